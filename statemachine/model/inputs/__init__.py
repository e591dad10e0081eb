"""Inputs: the result files that a job's tasks take from the jobs that it comes after.

A job with `inputs` is a consumer, and each job that it names is a producer. The files stay on the nodes that made them,
and never enter the state. This folder decides which results a task gets, and makes sure that they exist.

1. When a consumer starts, `sources.py` binds it to one iteration of each producer, and pins that iteration.
2. Each of its tasks is created *held*. `gate.py` releases the task for placement once all of its results are on nodes
   that are up, which `results.py` judges.
3. If a result is lost, the gate has its slot run again, as a recomputation (`recomputations.py`). A recomputation of a
   consumer is held in turn, so a loss is repaired as far up the pipeline as needed.
4. The task's node looks its results up with `queries.py`, and copies them. If it cannot, it gives the task back
   (`commands.py`), and the slot's next attempt is held again.
5. A recomputation may give different files (`versions.py`). The gate then finds the jobs that had read the earlier ones
   (`lineage.py`), and restarts them (`restarts.py`) or fails the consumer, so that no run mixes the two.
"""
