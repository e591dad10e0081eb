"""`cluster.map`: runs a Python function over many inputs, as an ordinary batch job. Read `payload.py` first.

This is the only package that pickles, and it runs only in the program that calls `map` and in that map's tasks. To the
cluster, the pickles are shipped files and a task's stdout.
"""
