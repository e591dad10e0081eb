"""A deterministic simulator that runs the library's real code under injected faults.

Time (`world.py`), the network (`network.py`) and disks (`disk.py`) are simulated, and all randomness comes from one
seed, so a seed replays exactly. `node.py` and `cluster.py` build a cluster from those parts. `faults.py` breaks it
while `workloads/` uses it, and `invariants.py` and `linearizability.py` check the results.

Read `simulation.py` first. This package may import the rest of the library and `transports`.
"""
