"""What the dashboard reads: queries whose answers stay small however large the cluster is, and the topics it follows.

These modules only read the other parts of the model, and nothing in the model imports them. Read `topics.py` first.
"""
