"""One manager of the cluster: its Raft replica, with the proposals, reads, watches, hooks and API built on it.

Read `member.py` first, which wires the parts together.
"""
