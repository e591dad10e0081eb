"""A replica inside the user's own process, with no daemon: a manager and a client in one object.

Read `replica.py` first, which is the public API. `lifecycle.py` runs the node behind it, `standby.py` shares it between
worker processes, and `blocking.py` wraps it for code without an event loop. This folder may import `node` and every
layer below that.
"""
