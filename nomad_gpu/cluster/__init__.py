"""Pure rules about the cluster as Nomad's servers see it: no I/O, clock or threads."""
