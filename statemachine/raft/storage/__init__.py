"""How the Raft log and its snapshots are kept on disk.

Read `interface.py` first: it says what the engine needs from a disk. `disk.py` implements that for a real one, with
the format in `log_file.py`, and the simulator has another implementation. This folder may import `protocol`, `runtime`
and `kernel`, and no other part of `raft`.
"""
