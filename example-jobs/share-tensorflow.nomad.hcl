# Ten TensorFlow workers on four cards. TF_FORCE_GPU_ALLOW_GROWTH keeps the first from taking all
# the memory, and one that stays over NOMAD_GPU_MEMORY_MIB anyway is stopped.
#
# In the plugin's config:
#   share {
#     replicas    = 4
#     over_budget = "stop"
#   }
job "share-tensorflow" {
  group "gpu" {
    count = 10

    task "show" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep -E 'GPU_|NVIDIA'; echo PID=$$; exec sleep 3600"]
      }

      resources {
        memory = 64

        device "nvidia/gpu-shared" {}
      }
    }
  }
}
