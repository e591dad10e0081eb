"""Prints the output of one task, or of all of a job's tasks, as it is written."""

import asyncio
from typing import BinaryIO

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.outputs import wait_announcer, with_prefix, write
from statemachine.client.api.logs import Stream, tasks_with_output
from statemachine.runtime.concurrency import race

_FOLLOWED_AT_ONCE = 64
"""The most tasks whose output is followed at once.

A further task's output is printed when a followed task has ended, or when the further task itself has.
"""
_POLL = 0.2
_LONGEST_LINE = 2**16
_announce_wait = wait_announcer(printing.say)
"""One announcer serves every `Copier`, so that following both of a task's streams names its node only once."""


class Copier:
    """Copies one stream of tasks' output to a file. Afterwards, `complete` says whether none of it was missing."""

    def __init__(
        self, cluster: sm.AsyncCluster, stream: Stream, file: BinaryIO, tail: int | None = None, *, prefix: bool = False
    ) -> None:
        self._cluster, self._stream, self._file, self._tail, self._prefix = cluster, stream, file, tail, prefix
        self._writing = asyncio.Lock()
        self.complete = True

    async def copy(
        self,
        task: sm.TaskInfo,
        *,
        follow: bool,
        patient: bool = False,
        sidecar: str | None = None,
        whole_lines: bool = False,
    ) -> None:
        """Copy one task's output. With `whole_lines`, write only complete lines, so that tasks do not mix in a line."""

        def report_missing(cause: object) -> None:
            self.complete = False
            printing.error(f"output of slot {task.slot} is missing: {cause}", sm.OutputMissing.code)

        held = b""
        pieces = self._cluster.jobs.output(
            task.id,
            self._stream,
            sidecar=sidecar,
            follow=follow,
            tail=self._tail,
            patient=patient,
            on_cut=report_missing,
            on_wait=_announce_wait,
        )
        try:
            async for data in with_prefix(task, pieces) if self._prefix else pieces:
                held += data
                end = held.rfind(b"\n") + 1 if whole_lines and len(held) < _LONGEST_LINE + len(data) else len(held)
                await self._write(held[:end])
                held = held[end:]
        except sm.OutputMissing as missing:
            report_missing(missing)
        await self._write(held)

    async def follow_job(self, name: str, iteration: int | None, slot: int | None) -> None:
        """Copy the ended tasks' output in slot order, then the others' as it is written, until the job ends.

        With `slot`, only that slot is copied, until it has ended.
        """
        jobs, seen, following = self._cluster.jobs, set[str](), set[asyncio.Task[None]]()
        job = await jobs.inspect(name, iteration=iteration)
        several = job.slots > 1

        async def take_ended() -> None:
            async for task in jobs.results(name, iteration=iteration):
                if task.id not in seen and slot in (None, task.slot):
                    seen.add(task.id)
                    await self.copy(task, follow=True, whole_lines=several)
                if task.slot == slot:
                    return

        async def take_live() -> None:
            while True:
                for done in [each for each in following if each.done()]:
                    following.remove(done)
                    done.result()
                for task in await jobs.tasks(name, iteration=iteration, slot=slot, running=True):
                    if task.id not in seen and len(following) < _FOLLOWED_AT_ONCE:
                        seen.add(task.id)
                        following.add(asyncio.create_task(self.copy(task, follow=True, whole_lines=several)))
                await asyncio.sleep(_POLL)

        attempts = await jobs.tasks(name, iteration=iteration, slot=slot)
        retried = {task.slot for task in attempts if task.state == "pending" and job.kind == "batch"}
        for task in tasks_with_output(attempts):
            if task.state.is_final and task.slot not in retried:
                seen.add(task.id)
                await self.copy(task, follow=False, patient=True)
        await race(take_ended(), take_live())
        await asyncio.gather(*following)

    async def _write(self, data: bytes) -> None:
        if data:
            async with self._writing:
                await write(self._file, data)
