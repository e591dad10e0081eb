"""The coordination recipes: locks, semaphores, elections, barriers and queues.

Read `locks.py` first. Each recipe holds or waits with a session of `api/sessions.py`, and the cluster decides who goes
next. These modules may import `api`, `rpc` and the layers below `client`.
"""
