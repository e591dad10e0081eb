"""Helpers that the system tests of the runner share."""

import secrets

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually


def submit(jobs, command, **fields):
    """Submit a job, and return its name."""
    return jobs.submit(sm.Job(name=f"job-{secrets.token_hex(4)}", command=command, **fields)).name


def started(jobs, name, count=1):
    """Wait until this many of a job's tasks are running, and return its tasks."""
    eventually(lambda: sum(task.state == "running" for task in jobs.tasks(name)) == count)
    return jobs.tasks(name)


def ended(jobs, name):
    """Wait until a job's only task has ended, and return it."""
    jobs.wait(name, TIMEOUT)
    [task] = jobs.tasks(name)
    return task


def stdout(jobs, task):
    return b"".join(jobs.output(task.id)).decode()
