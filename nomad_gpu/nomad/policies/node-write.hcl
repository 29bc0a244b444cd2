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
  # To see every allocation, to stop one, and for `nomad-gpu explain` to have a file parsed.
  capabilities = ["read-job", "alloc-lifecycle", "parse-job"]

  # A lock, so that nodes draining at once keep to a group's max_parallel together.
  variables {
    path "nomad-gpu/drain" {
      capabilities = ["write", "destroy"]
    }
  }
}
