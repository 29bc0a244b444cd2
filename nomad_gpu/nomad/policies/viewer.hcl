# For looking at the fleet's GPUs. It can change nothing.

# To see each node's devices.
node {
  policy = "read"
}

namespace "*" {
  # To see who holds them, and for `nomad-gpu explain` to have a file parsed.
  capabilities = ["read-job", "parse-job"]

  # To see which nodes take commands, and what they have stopped or changed.
  variables {
    path "nomad-gpu/doorbells/*" {
      capabilities = ["read", "list"]
    }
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
