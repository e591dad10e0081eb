"""This node's disks: their volumes, their mounts, and the leases under which tasks use them.

Read `mounts.py` first, which attaches disks to tasks. `manager.py` creates, copies and deletes volumes, and
`volumes.py` does the work on the file system. The rules for leases are in `statemachine.model.disks`.

This folder may import `statemachine`, `transports`, `linux/` and the runner's task types, but not the runner itself.
"""
