"""Services: jobs whose tasks keep running, and are replaced when they fail or when their spec changes.

Read `reconciler.py` first. `diff.py` computes what it has to do, and `endpoints.py` holds the published ports. A
service uses the same job and task records as a batch job, and its tasks go through the same READY gate.

These modules may import the kernel and the rest of the model, except for the job reconciler, which imports them.
"""
