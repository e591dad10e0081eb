"""Placing tasks on nodes. The leader chooses the nodes, and a replicated command checks each choice.

- `ready_gate.py` is that command: a task goes only to a READY node that has room for it. Read it first.
- `eligibility.py` has the gate's rule for one node, which the scheduler and `job why` share.
- `confinement.py` keeps operators' tasks away from the managers' files.
- `scheduler.py` chooses among the nodes that the gate would allow.
- `turns.py` decides which job is served next, and `reservations.py` keeps room free for large tasks.
- `prefetcher.py` chooses the short tasks that are sent to nodes ahead of their turn.
- `rivals.py` finds the job that another waits behind, for `job why`.
- `planner.py` is the leader hook that runs the scheduler and the job reconciler when something changes.

These modules may import the kernel and the rest of the model. `eligibility.py` imports only nodes and job specs, so
that the modules which the gate depends on can use it too.
"""
