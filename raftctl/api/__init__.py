"""The HTTP endpoints that a daemon serves: `/metrics` and `/health`.

Read `metrics.py` first. This package may import the daemon's roles, the runner and the library. The daemon imports it
only when `--metrics` is given.
"""
