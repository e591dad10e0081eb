"""Thin wrappers around Linux interfaces: system calls, processes, mounts and cgroups. Read `processes.py` first.

Supervisors import `libc`, `mounts` and `processes` without site-packages. Those three may import only the standard
library and each other, and this file must hold nothing but its docstring. The other modules may also import the
runner's task types and `statemachine`.
"""
