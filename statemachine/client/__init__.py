"""The client of a cluster: an async one, and a blocking one that runs it on a background thread.

Read `cluster.py` first. `api/` has one module for each noun, such as `cluster.kv`, `recipes/` has locks, barriers and
queues, and `rpc/` carries their requests to a gateway. `jobspec/` turns what a user wrote into a job's spec, and `oci/`
pushes container images.

This package may import `protocol`, `runtime`, `model`, `kernel` and `transports`, and `node.directory` to find the
local socket. It never reads stdin, and it imports anything slow only on first use.
"""
