# vLLM, with one model split over two GPUs that are joined by NVLink.
#
# On nodes whose cards are bridged in pairs, the plugin's config needs:
#   group_by = "nvlink"
job "vllm-nvlink-pair" {
  group "server" {
    network {
      port "http" {
        to = 8000
      }
    }

    # Fetching and loading the weights takes longer than Nomad's usual deadlines.
    update {
      healthy_deadline  = "30m"
      progress_deadline = "40m"
    }

    service {
      name     = "vllm"
      port     = "http"
      provider = "nomad"

      check {
        type     = "http"
        path     = "/health"
        interval = "15s"
        timeout  = "5s"
      }
    }

    task "vllm" {
      driver = "docker"

      config {
        image    = "vllm/vllm-openai:v0.10.2"
        args     = ["--model", "Qwen/Qwen2.5-32B-Instruct", "--tensor-parallel-size", "2"]
        ports    = ["http"]
        shm_size = 8589934592 # the two workers talk through shared memory

        image_pull_timeout = "20m"
      }

      resources {
        cpu    = 8000
        memory = 65536

        device "nvidia/gpu" {
          count = 2

          constraint {
            attribute = "${device.attr.nvlink}"
            value     = "true"
          }

          constraint {
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "75 GiB"
          }
        }
      }
    }
  }
}
