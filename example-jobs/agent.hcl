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
    # Every key is optional. This one gives containers their /dev nodes as well as the variable
    # for Docker's nvidia runtime.
    device_delivery = "both"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
