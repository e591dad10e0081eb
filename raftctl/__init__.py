"""The `raftctl` program, built on the `statemachine` library and on `transports`.

`cli/` is the command line, `daemon/` is a node's long-running process, `runner/` runs the node's tasks, and `api/`
serves the node's HTTP endpoints. Read `cli/root.py` or `daemon/main.py` first.
"""
