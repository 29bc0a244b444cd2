"""Pure rules about one node as its plugin sees it: no I/O, clock or threads."""
