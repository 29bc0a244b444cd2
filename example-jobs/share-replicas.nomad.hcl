# Three workers, each on half of a 1g.20gb MIG instance, or half of an L4 when those are full.
# TF_FORCE_GPU_ALLOW_GROWTH keeps TensorFlow from taking all the memory, and with over_budget, a
# worker that stays over NOMAD_GPU_MEMORY_MIB anyway is stopped.
#
# In the plugin's config:
#   share {
#     match       = ["1g.20gb", "NVIDIA L4"]
#     replicas    = 2
#     over_budget = "stop"
#   }
job "share-replicas" {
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
