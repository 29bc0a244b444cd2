"""Teams, which are namespaces: what each holds, and what it is due."""
