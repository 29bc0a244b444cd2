# Two services, each on half of one L40S, which has no MIG.
#
# In the plugin's config:
#   share {
#     match    = ["NVIDIA L40S"]
#     replicas = 2
#   }
job "share-halves" {
  group "gpu" {
    count = 2

    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep -E 'GPU_|NVIDIA'; echo PID=$$; exec sleep 3600"]
      }

      resources {
        memory = 64

        device "nvidia/gpu-shared" {
          constraint {
            attribute = "${device.attr.model}"
            value     = "NVIDIA L40S"
          }
        }
      }
    }
  }
}
