# A Nomad client with nomad-gpu. Merge it into your own config in /etc/nomad.d.
data_dir   = "/opt/nomad/data"
plugin_dir = "/opt/nomad/data/plugins"

client {
  enabled = true
}

# Without this, Nomad 1.11 shows no usage, of GPUs or anything else, in `nomad alloc status`.
telemetry {
  publish_allocation_metrics = true
}

# The label is the launcher's file name in plugin_dir.
plugin "nomad-gpu" {
  config {
    # Variables for Docker's nvidia runtime, and /dev nodes for exec tasks.
    device_delivery = "both"

    # raw_exec tasks can open every GPU; this tells CUDA which one is theirs.
    set_cuda_visible_devices = true
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
