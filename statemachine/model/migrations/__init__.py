"""Code that is needed only to apply commands as an earlier release did.

It runs when an old log is replayed, and while a cluster still has managers of that release. It imports nothing else
from the model. Read `cluster/upgrades.py` first, which decides when the old behaviour ends.
"""
