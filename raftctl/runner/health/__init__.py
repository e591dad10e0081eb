"""Health checks for the tasks of services. Read `monitor.py` first, which schedules the checks in `checks.py`.

This folder may import the task directory, `linux/`, the supervisor's helpers, `statemachine` and `transports`.
"""
