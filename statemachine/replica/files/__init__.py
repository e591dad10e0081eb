"""A manager's part of the file store: the blocks on its disk, copying them from other managers, and serving them.

Read `replicator.py` first. `model/files/` has the format and the replicated records, and `replica/block_storage.py`
the interface to the disk.
"""
