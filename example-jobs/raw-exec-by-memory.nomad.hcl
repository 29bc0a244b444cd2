# For plain GPUs and fixed MIG layouts: any device with enough memory, and an instance if one fits.
# raw_exec tasks are not confined: CUDA_VISIBLE_DEVICES points CUDA at the right one.
job "raw-exec-by-memory" {
  type = "batch"

  group "gpu" {
    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_GPU_UUIDS"]
      }

      resources {
        device "nvidia/gpu" {
          # The unit is required: "16384" alone never matches.
          constraint {
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "16 GiB"
          }

          affinity {
            attribute = "${device.attr.mig}"
            value     = "true"
            weight    = 100
          }
        }
      }
    }
  }
}
