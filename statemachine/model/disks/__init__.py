"""Disks: named storage that one task at a time may mount.

A disk of kind `dir` or `block` is local, and its data is in a volume on one node. A `shared` disk is a path, such as an
NFS mount, that several nodes can reach.

Read `records.py` first for the data, and then `leases.py` for the rule that a disk has one writer. `queue.py` decides
which job gets a disk next, `provisioning.py` creates and removes disks, and `migration.py` moves them.

These modules may import the kernel and the rest of the model. `records.py` imports nothing about jobs, because job
records import it. The nodes' side of the work is in `raftctl/runner/disks/`.
"""
