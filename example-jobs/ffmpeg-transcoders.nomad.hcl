# Live transcoders, four to an L4. Start one for each stream:
#   nomad job dispatch -meta input=URL -meta output=URL ffmpeg-transcoders
#
# In the plugin's config:
#   share {
#     match    = ["NVIDIA L4"]
#     replicas = 4
#   }
job "ffmpeg-transcoders" {
  type = "batch"

  parameterized {
    meta_required = ["input", "output"]
  }

  group "stream" {
    task "ffmpeg" {
      driver = "docker"

      config {
        image = "jrottenberg/ffmpeg:7.1-nvidia2204"
        args = [
          "-hwaccel", "cuda", "-hwaccel_output_format", "cuda", "-i", "${NOMAD_META_input}",
          "-vf", "scale_cuda=-2:720", "-c:v", "h264_nvenc", "-b:v", "3M", "-c:a", "copy",
          "-f", "flv", "${NOMAD_META_output}",
        ]
      }

      # Without "video", the container lacks the driver's encoder and decoder libraries.
      env {
        NVIDIA_DRIVER_CAPABILITIES = "compute,utility,video"
      }

      resources {
        cpu    = 1000
        memory = 1024

        device "nvidia/gpu-shared" {
          # A100s and H100s have no encoder, so name a model that has one.
          constraint {
            attribute = "${device.attr.model}"
            value     = "NVIDIA L4"
          }
        }
      }
    }
  }
}
