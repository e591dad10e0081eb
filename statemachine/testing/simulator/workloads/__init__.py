"""The simulated clients that use the cluster during a simulation, each with the checks for the feature that it uses.

There is one module for each feature. Read `kv.py` first. Workloads may import the simulator and the rest of the
library, and take all their randomness from the cluster's seed.
"""
