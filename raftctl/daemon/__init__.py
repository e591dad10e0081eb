"""The daemon: a node's long-running process, and the code that starts and stops it.

Read `main.py` first. It runs the node's role (`roles.py`) beside the agent that runs its tasks (`agent.py`).

This package may import `raftctl.runner`, `raftctl.api` and the library, but not `raftctl.cli`. The command line imports
`config.py`, `control.py` and `apps.py` at every start, so those three must not import the rest.
"""
