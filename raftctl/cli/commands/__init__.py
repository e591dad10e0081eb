"""The commands, with one module for each noun. `root.py` lists which module defines which command.

Read `kv.py` first. A command's docstring is its `--help`, and what it returns is its exit code. These modules may
import `support`, and anything else that `raftctl.cli` may.
"""
