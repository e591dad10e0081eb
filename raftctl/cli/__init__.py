"""The `raftctl` command line. A command parses its arguments, calls the public client, and prints the result.

Read `root.py` first, then `commands/kv.py` as an example. This package may import `statemachine`, except its Raft
engine, and `raftctl.daemon` and `raftctl.runner` for commands that act on this machine.
"""
