"""Kills a process at a chosen step of its work on files."""

import itertools
import multiprocessing
import os
import signal
import sys


def is_killed_at(step, work, *arguments):
    """Run `work` in a fork that dies just before that many syncs, renames and deletions. False if it ends first."""

    def run():
        steps = itertools.count()

        def count(event, _=None):
            if event in ("sync", "os.rename", "os.remove", "os.rmdir") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        def counted(sync):
            return lambda descriptor: count("sync") or sync(descriptor)

        sys.addaudithook(count)
        os.fsync, os.fdatasync = counted(os.fsync), counted(os.fdatasync)
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
