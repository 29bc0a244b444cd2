"""How a node's GPUs are joined to each other and to its CPUs, and the sets that this makes."""
