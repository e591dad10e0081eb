"""`python crashing_daemon.py STEP raftctl ...` runs a real daemon that kills itself at that step of its next task."""

import os
import pkgutil
import runpy
import signal
import sys

import psutil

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
        before("spawner:Spawner.spawn", lambda spawner, *_: psutil.Process(spawner._process.pid).suspend())


if __name__ == "__main__":
    doom(sys.argv[1])
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
