# The smallest MIG instance that has 16 GiB, made when the job arrives.
# The node needs a mig_on_demand block, and mig_device_type = "gpu-mig".
job "on-demand-slice" {
  type = "batch"

  group "gpu" {
    task "show" {
      driver = "docker"

      config {
        image   = "nvidia/cuda:12.4.1-base-ubuntu22.04"
        command = "nvidia-smi"
        args    = ["-L"]
      }

      resources {
        device "nvidia/gpu-mig" {
          constraint {
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "16 GiB"
          }
        }
      }
    }
  }
}
