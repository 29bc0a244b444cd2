# The smallest MIG instance with 4 GiB, which is made for this job if none is free.
# The node needs `mig_on_demand {}`.
job "raw-exec-on-demand" {
  type = "batch"

  group "gpu" {
    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_GPU_UUIDS"]
      }

      resources {
        device "nvidia/gpu-mig" {
          constraint {
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "4 GiB"
          }
        }
      }
    }
  }
}
