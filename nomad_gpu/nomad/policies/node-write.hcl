# Lets nomad-gpu move allocations, and use mig_from_meta and on_mig_change = "drain_node".

# To learn this node's id.
agent {
  policy = "read"
}

# To write node meta and start node drains. Nomad cannot limit this to one node.
node {
  policy = "write"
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
