"""Everything that touches the NVIDIA driver. NVML itself runs only in a child process."""
