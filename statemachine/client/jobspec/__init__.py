"""Turning a job that a user wrote, in Python or in a job file, into the spec that the cluster stores.

Read `job.py` first, which defines the fields. `file.py` reads job files into that type, and `compile.py` checks it and
builds the spec. These modules may import `model` and `kernel`, and never contact the cluster.
"""
