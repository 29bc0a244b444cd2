# A CI job on two time-sliced GPUs. It gets two different ones, or waits.
#
# In the plugin's config:
#   share {
#     replicas = 4
#   }
job "share-two-gpus" {
  type = "batch"

  group "gpu" {
    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep -E 'GPU_|NVIDIA'; echo PID=$$; exec sleep 3600"]
      }

      resources {
        memory = 64

        device "nvidia/gpu-shared" {
          count = 2

          # Leave the low replicas to jobs that need one GPU, so that the high ones stay in sets.
          affinity {
            attribute = "${device.attr.replica}"
            operator  = ">"
            value     = "2"
            weight    = 100
          }
        }
      }
    }
  }
}
