"""A model of how Nomad's scheduler matches a job's `device` blocks to the cluster's devices."""
