"""A running member: proposals, reads, watches, hooks, and serving requests."""
