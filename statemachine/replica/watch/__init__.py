"""How a replica, and the clients that watch through it, learn of changes to the replicated state.

Read `feed.py` first. `streams.py` and `rows.py` subscribe to that feed to serve watches of keys and of tables' rows.
This folder may import `consensus/fsm.py`, `protocol`, `runtime`, `model` and `kernel`.
"""
