"""The built-in features of the cluster, written as deterministic apps on the kernel.

Every replica applies the same commands in the same order, so nothing here reads a clock, draws a random number, does
I/O or logs. This package imports only `statemachine.kernel`, `transports.address` and pure libraries. Work that only
the leader does is in `while_leader` hooks: a hook proposes a command, and the command checks everything again.

Old logs must replay to the same digest. So the text that a command stores, such as an event's message or a task's
reason, must never change, and new behaviour waits for `cluster/upgrades.py`. The messages of raised errors may change.

Read `builtin.py` first for the list of apps, and then the folder of the concept that you need:

- `cluster/`: nodes, joining, heartbeats, roles, gateway assignment, drains, users, settings and restores.
- `jobs/`: jobs, tasks, the job reconciler, dependencies, schedules and secrets.
- `inputs/`: which results of earlier jobs a task gets, and the recomputation of those that are lost.
- `alerts/`: who is told when a run fails, and the delivery of those alerts.
- `scheduling/`: choosing nodes for tasks, and the READY gate that checks each choice.
- `services/`: the service reconciler, rolling updates and published ports.
- `disks/`: disks, leases and moves.
- `containers/`: image names, registries and the container network.
- `kv/`: keys, locks and sessions.
- `migrations/`: behaviour that is needed only for the logs of earlier releases.
"""
