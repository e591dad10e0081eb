"""A node on its machine, in either role: its data directory, port and certificate, and how it joins and stays a member.

The daemon and embedded replicas both use this folder. Read `startup.py` first, then `server.py` for a manager, and
`gateway_link.py` and `heartbeat.py` for a runner. It may import `replica` and every layer below that. Clients import
`directory.py`, so that module must stay quick to load.
"""
