"""The rules of `explain`: why a job does not get its GPUs, and what would change that."""
