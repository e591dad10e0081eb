"""The key-value store, locks, and the sessions that keys and locks can be tied to.

Read `store.py` first for keys, or `sessions.py` and then `locks.py` for locks. `closing.py` ends a session, and
`expiry.py` is the leader's timer for sessions and disk leases.

Clients import every module here except `expiry.py` when they start. So only that one may import nodes, jobs or disks.
"""
