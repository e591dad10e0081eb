"""This node's side effects: it starts, watches and stops the tasks that the cluster assigns to it."""
