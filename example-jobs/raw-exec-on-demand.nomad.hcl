# At least 4 GB of one GPU: an instance, a share or a card, which is made for this job if none is
# free. The node needs `mig_on_demand {}`, or a `share` block with `on_demand = true`.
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
        device "nvidia/4GB" {}
      }
    }
  }
}
