"""The code that runs in the NVML child process. Nothing else imports pynvml."""
