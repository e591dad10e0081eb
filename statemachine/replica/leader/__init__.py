"""What runs only on the leader: the runner of every app's `while_leader` hooks, and two built-in hooks.

Read `hooks.py` first. The event log and the schedules are here, and not in `model`, because they need a logger and time
zones. This folder may import `consensus`, `watch`, the pacer in `api`, `client`, and the layers below those.
"""
