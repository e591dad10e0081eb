"""What a node serves besides its own protocol: `/metrics`, etcd's API, and the HTTP API with the dashboard.

The last two are front ends, which run as child processes and share `manager.py` and `process.py`. This package may
import the daemon, the runner and the library. Nothing in it is loaded until it is used, except `extras.py`.
"""
