"""The cluster's members and its cluster-wide state.

Read `nodes.py` first. A node's life then runs through `join.py`, `identity.py`, `heartbeats.py`, `gateways.py`,
`roles.py` and `drains.py`. `record.py`, `config.py`, `users.py`, `upgrades.py` and `restore.py` concern the cluster as
a whole.

These modules may import the kernel and the rest of the model. Every client imports `record.py`, `instances.py` and
`gateway_preference.py` when it starts, so those three import nothing else from the model.
"""
