# For the plugin's own token. It lets nomad-gpu move allocations off this node's GPUs.

# To learn this node's id.
agent {
  policy = "read"
}

$node_rule

namespace "*" {
  # To see every allocation and deployment, to stop an allocation, and for `nomad-gpu explain` to
  # have a file parsed.
  # A planner of on-demand GPUs also lists the jobs, to count what waits in one request.
  capabilities = ["read-job", "alloc-lifecycle", "parse-job", "list-jobs"]

  variables {
    # A lock, so that nodes draining at once keep to a group's max_parallel together.
    path "nomad-gpu/drain" {
      capabilities = ["write", "destroy"]
    }

    # For GPUs that follow the queue. Any node that has some may be elected as the planner.
    path "nomad-gpu/on-demand/*" {
      capabilities = ["read", "list", "write", "destroy"]
    }

    # To see which moves an operator has agreed to. A node cannot agree to one itself.
    path "nomad-gpu/make-room/*" {
      capabilities = ["read", "list"]
    }

    # To tell the owners of jobs why their allocations were stopped.
    path "nomad-gpu/stops/*" {
      capabilities = ["write"]
    }

    # The rest is for remote_control. A node can read its requests, but cannot write one.
    path "nomad-gpu/requests/*" {
      capabilities = ["read", "list"]
    }
    path "nomad-gpu/doorbells/*" {
      capabilities = ["read", "write"]
    }
    path "nomad-gpu/replies/*" {
      capabilities = ["read", "write"]
    }
    path "nomad-gpu/history/*" {
      capabilities = ["write"]
    }
  }
}
