# For someone who runs jobs on GPUs in one namespace. It shows no job of any other namespace.

# To see each node's devices.
node {
  policy = "read"
}

# To run jobs, follow their output, open shells in them, and stop them.
namespace "$namespace" {
  capabilities = [
    "submit-job", "dispatch-job", "read-job", "list-jobs", "parse-job",
    "read-logs", "read-fs", "alloc-exec", "alloc-lifecycle",
  ]
}

# These variables are in the default namespace. A rule that named it would override what the
# token's other policies grant there through "*".
namespace "*" {
  variables {
    # To see which devices are held, and what could be made on demand. These name no job.
    path "nomad-gpu/on-demand/held/*" {
      capabilities = ["read"]
    }
    path "nomad-gpu/on-demand/reports/*" {
      capabilities = ["read", "list"]
    }

    # To see that a planner is at work.
    path "nomad-gpu/on-demand/planner" {
      capabilities = ["read", "list"]
    }
    path "nomad-gpu/on-demand/at-work" {
      capabilities = ["read", "list"]
    }

    # To see what it does for this namespace's jobs, and why nodes have stopped any of them.
    path "nomad-gpu/on-demand/boards/$namespace" {
      capabilities = ["read"]
    }
    path "nomad-gpu/stops/$namespace/*" {
      capabilities = ["read"]
    }
  }
}
