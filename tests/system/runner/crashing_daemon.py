"""`python crashing_daemon.py STEP raftctl ...` runs a real daemon that kills itself at that step of its next task."""

import os
import pkgutil
import runpy
import signal
import sys

import psutil
from msgspec.structs import replace

from raftctl.runner import spawner, task

STEPS = {
    "before the record": ("state:StateStore.add", ""),
    "between record and preparation": ("launcher:Launcher.prepare", ""),
    "between preparation and spawn": ("spawner:Spawner.spawn", ""),
    "between spawn and claim": ("task:TaskRunner._stay_connected", ""),
    "running but unreported": ("runner:Runner._report", "running"),
    "exited but unrecorded": ("state:StateStore.end", ""),
    "exited but unreported": ("runner:Runner._report", "failed"),
    "reported but unsettled": ("state:StateStore.settle", ""),
    "reported but uncollected": ("state:StateStore.collect", ""),
    "collected but not deleted": ("task_directory:TaskDirectory.remove", ""),
    "half deleted": ("task_directory:remove_tree", "with its claim"),
    "deleted but not forgotten": ("state:StateStore.forget", ""),
}
"""The function that it dies on entering, and a word that the call must mention besides the task."""
SHORT_STEPS = {
    "before a hand-over to an idle supervisor": ("spawner:Spawner._send_to_idle", lambda spawner, *_: spawner._idle),
    "after a hand-over to an idle supervisor": (
        "spawner:Spawner._dismiss_after",
        lambda spawner, channel, _: channel in spawner._busy and channel in spawner._timers,
    ),
    "a supervisor is idle again": ("spawner:Spawner._receive", lambda *_: True),
    "a prefetched task gets its turn": ("task:TaskRunner.give_turn", lambda task: task._assigned.is_prefetched),
    "prefetched and ended, but unreported": (
        "runner:Runner._report",
        lambda runner, report: report.state.is_final and runner._assigned[report.task].is_prefetched,
    ),
    "given back but unrecorded": ("state:StateStore.end", lambda _, report: report.is_given_back),
    "given back but unreported": ("runner:Runner._report", lambda _, report: report.is_given_back),
}
"""The steps that only a job of many short tasks has, each with the function and a condition on its arguments."""


def before(place, action):
    module, _, name = place.partition(":")
    owner, _, name = name.rpartition(".")
    owner = pkgutil.resolve_name(f"raftctl.runner.{module}:{owner}")
    function = getattr(owner, name)

    def wrapper(*args, **options):
        action(*args)
        return function(*args, **options)

    setattr(owner, name, wrapper)


def doom(step):
    place, word = STEPS[step]
    tasks = []

    def die(*args):
        call = repr([*args, getattr(args[0], "path", None), getattr(args[0], "_id", None)])
        if isinstance(args[0], os.PathLike) and os.path.exists(f"{args[0]}/claim"):
            call += "with its claim"
        if tasks and tasks[0] in call and word in call:
            os.kill(os.getpid(), signal.SIGKILL)

    before(place, die)
    before("state:StateStore.add", lambda _, given: tasks.extend(given))
    if step == "between spawn and claim":  # The request waits in the socket of a spawner that is frozen.
        before("spawner:Spawner.spawn", lambda own, *_: psutil.Process(own._process.pid).suspend())


def doom_among_short_tasks(step):
    """Also have every task count as short, however busy the machine is."""
    place, is_due = SHORT_STEPS[step]
    before(place, lambda *args: is_due(*args) and os.kill(os.getpid(), signal.SIGKILL))
    spawner.SHORT_TASK = spawner.IDLE_TIMEOUT = 600
    usual = task.final_report
    task.final_report = lambda *args: replace(report := usual(*args), ended_at=report.started_at)


if __name__ == "__main__":
    (doom if sys.argv[1] in STEPS else doom_among_short_tasks)(sys.argv[1])
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
