"""The rules of MIG: layouts, the steps between them, and who is stranded by a change."""
