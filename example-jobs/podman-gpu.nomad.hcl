# One GPU or MIG instance in a Podman container. The node needs the NVIDIA Container Toolkit.
#
# In the plugin's config:
#   cdi = true
job "podman-gpu" {
  type = "batch"

  group "gpu" {
    task "smi" {
      driver = "podman"

      config {
        image   = "docker.io/nvidia/cuda:12.4.1-base-ubuntu22.04"
        command = "nvidia-smi"
        args    = ["-L"]

        # One name, which stands for all the devices that the block below gets.
        devices = ["${NOMAD_GPU_CDI_DEVICE}"]

        # Where SELinux enforces, a container may not open a GPU without this.
        selinux_opts = ["disable"]
      }

      resources {
        device "nvidia/gpu" {}
      }
    }
  }
}
