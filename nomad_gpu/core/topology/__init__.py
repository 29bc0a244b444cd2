"""The links of a node's GPUs to each other and to its CPUs, and the sets that these make."""
