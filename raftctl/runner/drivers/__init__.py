"""Task drivers, which do the part of a task's set-up that depends on its kind: process, container or registry.

Read `process.py` first, which defines the `Driver` interface. A driver only completes a task's `Launch`; the supervisor
runs every kind of task. Drivers may import the task directory, `linux/`, the supervisor's helpers, `statemachine` and
`transports`, but not the runner or the launcher.
"""
