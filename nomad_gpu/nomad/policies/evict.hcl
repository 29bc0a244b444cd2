# Lets nomad-gpu move allocations off this node's GPUs.

# To learn this node's id.
agent {
  policy = "read"
}

# To see the node's devices and allocations as the servers have them.
node {
  policy = "read"
}

namespace "*" {
  # To see every allocation, to stop one, and for `nomad-gpu explain` to have a file parsed.
  capabilities = ["read-job", "alloc-lifecycle", "parse-job"]

  # A lock, so that nodes draining at once keep to a group's max_parallel together.
  variables {
    path "nomad-gpu/drain" {
      capabilities = ["write", "destroy"]
    }
  }
}
