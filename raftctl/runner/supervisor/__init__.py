"""Supervisors: one small process for each task, which runs the task and outlives the daemon. Read `main.py` first.

The fork server (`forking.py`) and the supervisors that it forks run with `python -I -S`. To stay small they import only
the standard library, this folder, and the modules of `linux/` that say so. This file must therefore hold nothing but
its docstring. The exception is `client.py`, which is the daemon's end of a supervisor's socket.
"""
