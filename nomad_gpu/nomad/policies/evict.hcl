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
  # To see every allocation, and to stop one.
  capabilities = ["read-job", "alloc-lifecycle"]

  # A lock, so that nodes draining at once keep to a group's max_parallel together.
  variables {
    path "nomad-gpu/drain" {
      capabilities = ["write", "destroy"]
    }
  }
}
