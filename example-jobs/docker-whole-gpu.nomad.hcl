# One whole GPU in a container. The node needs the NVIDIA Container Toolkit.
job "docker-whole-gpu" {
  type = "batch"

  group "gpu" {
    task "smi" {
      driver = "docker"

      config {
        image   = "nvidia/cuda:12.4.1-base-ubuntu22.04"
        command = "nvidia-smi"
      }

      resources {
        device "nvidia/gpu" {
          # Without this, a MIG instance would do as well.
          constraint {
            attribute = "${device.attr.mig}"
            value     = "false"
          }
        }
      }
    }
  }
}
