# For running the fleet's GPUs. Its holder can have any node with remote_control = true cordon,
# drain, reset or re-partition its GPUs, and so can stop any job on them. It can also have services
# moved off the on-demand GPUs of any node.

# To see each node's devices.
node {
  policy = "read"
}

namespace "*" {
  # To see who holds them, and for `nomad-gpu explain` to have a file parsed.
  capabilities = ["read-job", "parse-job"]

  variables {
    # To send a command, and to read the answer.
    path "nomad-gpu/requests/*" {
      capabilities = ["list", "write", "destroy"]
    }
    path "nomad-gpu/doorbells/*" {
      capabilities = ["read", "list", "write"]
    }
    path "nomad-gpu/replies/*" {
      capabilities = ["read", "list", "destroy"]
    }
    path "nomad-gpu/rollouts/*" {
      capabilities = ["read", "write", "destroy"]
    }

    # For `nomad-gpu make-room` to have services moved off on-demand GPUs.
    path "nomad-gpu/make-room/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }

    # To see what the nodes have stopped or changed.
    path "nomad-gpu/history/*" {
      capabilities = ["read"]
    }
    path "nomad-gpu/stops/*" {
      capabilities = ["read"]
    }

    # For `nomad-gpu queue` and `explain` to see what is being made on demand.
    path "nomad-gpu/on-demand/*" {
      capabilities = ["read", "list"]
    }
  }
}
