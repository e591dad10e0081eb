"""The runner starts, watches and stops the tasks that the cluster assigns to this node, as a Nomad client does.

Read `runner.py` first, then `task.py` for the life of one task, and `supervisor/main.py` for the process that runs it.
`launcher.py` prepares a task with the help of `drivers/` and `disks/`. `state.py` and `task_directory.py` hold what
survives a restart, and `gc.py` deletes it. `shipped_files.py` gives a task its files through `file_cache.py`, and
`delivered_files.py` deletes them when it ends. `ingress.py` and `proxy.py` serve published ports.

The runner reaches the cluster only through a client. It may import `statemachine` and `transports`, but not
`statemachine.raft`, the daemon or the command line. Supervisors import this package without site-packages, so this file
must hold nothing but its docstring.
"""
