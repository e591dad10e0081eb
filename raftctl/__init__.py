"""The program: its command line, its daemon, and the runner of this node's tasks."""
