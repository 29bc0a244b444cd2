# 10 GiB on one GPU or MIG instance.
#
# In the plugin's config:
#   share {
#     memory_unit = "1GiB"
#   }
job "share-by-memory" {
  group "gpu" {
    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep -E 'GPU_|NVIDIA'; echo PID=$$; exec sleep 3600"]
      }

      resources {
        memory = 64

        device "nvidia/gpu-memory" {
          count = 10
        }
      }
    }
  }
}
