# Half of a 1g.20gb MIG instance, or half of an L4 when those are full.
#
# In the plugin's config:
#   share {
#     match    = ["1g.20gb", "NVIDIA L4"]
#     replicas = 2
#   }
job "share-burst" {
  group "gpu" {
    count = 3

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
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "9 GiB"
          }

          affinity {
            attribute = "${device.attr.mig_profile}"
            value     = "1g.20gb"
            weight    = 100
          }
        }
      }
    }
  }
}
