"""`cluster.jobs`: running batch jobs, and reading what they wrote."""

import asyncio
import builtins
import contextlib
import datetime
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import asdict

from statemachine.client.caller import Caller
from statemachine.client.job import Job
from statemachine.client.packing import Packed, pack
from statemachine.client.task_node import Stream, TaskNode
from statemachine.concurrency import off_loop
from statemachine.kernel import blobs
from statemachine.kernel.errors import Conflict, NotFound, OutcomeUnknown, Timeout, Unavailable
from statemachine.model import jobs, listings, reconciler, stories
from statemachine.model.jobs import JobRecord
from statemachine.model.listings import JobInfo, TaskInfo
from statemachine.protocol.documents import Step, TaskStory

_UPLOADS_AT_ONCE = 16


class AsyncJobs:
    """A job is named by its name, or by a unique prefix of its ID."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def submit(self, job: Job) -> JobInfo:
        """Start a job. If one of that name has ended, this is its next iteration, and the last one is removed."""
        packed = await off_loop(pack, job)
        await self._upload(packed)
        return listings.summarise(await self._caller.call(reconciler.submit, packed.spec))

    async def inspect(self, job: str) -> JobInfo:
        return await self._caller.read(listings.inspect_job, job)

    async def list(self) -> builtins.list[JobInfo]:
        found: builtins.list[JobInfo] = []
        while True:
            found += (page := await self._caller.read(listings.job_page, found[-1].name if found else ""))
            if len(page) < listings.PAGE:
                return found

    async def stop(self, job: str) -> JobInfo:
        """Start no more slots, and stop those that run. `wait` returns once they have ended."""
        return listings.summarise(await self._caller.call(reconciler.stop, job))

    async def remove(self, job: str) -> None:
        """Remove a job that has ended, with its tasks' records."""
        removed = await self._caller.call(reconciler.remove, job)
        with contextlib.suppress(Unavailable):  # It has committed, and the next leader finishes it.
            async with contextlib.aclosing(self._caller.watch(jobs.jobs, removed.name)) as updates:
                async for rows in updates:
                    if not any(record.removing for record in rows.values()):
                        return

    async def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """Wait until the job has ended, well or not, and none of its tasks is left."""
        try:
            async with asyncio.timeout(timeout):
                async for record in self._records(job):
                    last = record
        except TimeoutError:
            raise Timeout(f"job {job} did not end within {timeout:g}s") from None
        return listings.summarise(last)

    async def watch(self, job: str) -> AsyncGenerator[JobInfo, None]:
        """The job now, and again as its counts change, until it has ended."""
        async with contextlib.aclosing(self._records(job)) as records:
            async for record in records:
                yield listings.summarise(record)

    async def tasks(self, job: str | None = None) -> builtins.list[TaskInfo]:
        """The tasks of a job's current iteration, or all tasks, by slot and attempt."""
        found: builtins.list[TaskInfo] = []
        while True:
            found += (page := await self._caller.read(listings.task_page, job, found[-1] if found else None))
            if len(page) < listings.PAGE:
                return found

    async def results(self, job: str) -> AsyncGenerator[TaskInfo, None]:
        """Each slot's last attempt, as the slot ends, until the job has ended."""
        seen = 0
        async with contextlib.aclosing(self._records(job)) as records:
            async for record in records:
                while seen < record.ended:
                    page = await self._caller.read(listings.ended_page, record.name, record.iteration, seen)
                    if not page:
                        raise NotFound(f"job {record.name} was removed")
                    for task in page:
                        seen += 1
                        yield task

    async def live_tasks(self, job: str) -> builtins.list[TaskInfo]:
        """Up to 500 of the tasks that are placed, and have not ended."""
        return await self._caller.read(listings.live_tasks, job)

    async def inspect_task(self, task: str) -> TaskStory:
        """A task is named by its ID, or a unique prefix of that."""
        found = await self._caller.read(stories.story, task)
        steps = [Step(datetime.datetime.fromtimestamp(time, datetime.UTC), words) for time, words in found.steps]
        return TaskStory(**asdict(found.task), command=found.command, story=steps)

    def output(
        self,
        task: str,
        stream: Stream = "stdout",
        *,
        sidecar: str | None = None,
        follow: bool = False,
        tail: int | None = None,
        patient: bool = False,
        on_cut: Callable[[str], object] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """What a task or its sidecar has written, or the last `tail` lines. With `follow`, until the task ends.

        Raises `OutputMissing` if its node is away; if `patient`, only once the cluster has given that node up. Where
        some was cut, `on_cut` is told. Without that, `OutputMissing` is raised after the last byte.
        """
        node = TaskNode(self._caller, task, patient=patient or follow, sidecar=sidecar)
        return node.stream(stream, follow=follow, tail=tail, on_cut=on_cut)

    async def _upload(self, packed: Packed) -> None:
        caller, chunks = self._caller.options(), list(packed.chunks.values())
        try:
            for start in range(0, len(chunks), _UPLOADS_AT_ONCE):
                await asyncio.gather(*(caller.call(blobs.write, each) for each in chunks[start:][:_UPLOADS_AT_ONCE]))
        except OutcomeUnknown:
            raise Unavailable("the job's items and files could not be uploaded, so it was not submitted") from None

    async def _records(self, job: str) -> AsyncGenerator[JobRecord, None]:
        first = await self._caller.read(jobs.resolve, job)
        async with contextlib.aclosing(self._caller.watch(jobs.jobs, first.name)) as updates:
            async for rows in updates:
                if (record := rows.get(first.name)) is None:
                    raise NotFound(f"job {first.name} was removed")
                if (record.id, record.iteration) != (first.id, first.iteration):
                    raise Conflict(f"job {first.name} ended, and was started again before its result was read")
                yield record
                if record.is_over:
                    return
