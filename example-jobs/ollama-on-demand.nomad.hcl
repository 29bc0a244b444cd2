# Ollama, on 16 GiB of any on-demand GPU. The instance or share is made when the job arrives.
#
# In the plugin's config, for GPUs with MIG and for those without:
#   mig_on_demand {}
#   share {
#     memory_unit = "1GiB"
#     on_demand   = true
#   }
job "ollama-on-demand" {
  group "server" {
    network {
      port "http" {
        to = 11434
      }
    }

    # The models stay when the job is updated.
    ephemeral_disk {
      size   = 20000
      sticky = true
    }

    service {
      name     = "ollama"
      port     = "http"
      provider = "nomad"

      check {
        type     = "http"
        path     = "/api/version"
        interval = "15s"
        timeout  = "5s"
      }
    }

    task "ollama" {
      driver = "docker"

      config {
        image = "ollama/ollama:0.12.3"
        ports = ["http"]
      }

      env {
        OLLAMA_MODELS = "${NOMAD_ALLOC_DIR}/data/models"
      }

      resources {
        cpu    = 2000
        memory = 8192

        device "nvidia/16GiB" {}
      }
    }
  }
}
