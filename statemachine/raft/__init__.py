"""The Raft engine: it replicates a log of opaque commands, and applies them to a state machine in order.

Read `engine.py` first, which drives everything, and then `core.py`, which holds the protocol's rules. PySyncObj sits
behind `pysyncobj_adapter.py`, and no other module imports it. This folder may import `protocol`, `runtime` and
`kernel`. It knows nothing about jobs, nodes or clients.
"""
