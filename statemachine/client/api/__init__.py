"""The client's API, with one module for each noun: `cluster.kv` is `kv.py`, and `cluster.jobs` is `jobs.py`.

Read `kv.py` first. A method checks its arguments, and calls a command or query of `model` through a `Caller`. The
blocking form of a class follows its async form, except that of `kv`, which is in `client/blocking.py`. These modules
may import the rest of `client` and the layers below it.
"""
