"""Connects the Raft engine to the cluster: the replicated state, proposals, reads, and links to the other managers.

Read `fsm.py` first, which applies the log, and then `proposer.py` and `router.py`, which carry a write to it. This
folder may import `raft`, `protocol`, `runtime`, `model` and `kernel`, and the replica's `config.py` and change feed.
"""
