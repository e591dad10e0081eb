"""`cluster.jobs`: running batch jobs, and reading what they wrote."""

import asyncio
import builtins
import contextlib
import datetime
import io
import os
from collections.abc import AsyncGenerator, Callable, Iterable
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import asdict, replace

from statemachine.client.api.large_changes import await_effects, await_settled, call_or_begin
from statemachine.client.api.logs import Stream, TaskNode
from statemachine.client.api.results import Fetched, Fetcher
from statemachine.client.jobspec.compile import Packed, pack
from statemachine.client.jobspec.job import Job
from statemachine.client.jobspec.text_files import Source
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.retry import keeping_doubt
from statemachine.client.sync import Blocking, blocking, blocking_iterator
from statemachine.kernel import blobs
from statemachine.kernel.errors import (
    Conflict,
    Denied,
    Invalid,
    NotFound,
    OutcomeUnknown,
    OutputMissing,
    Timeout,
    Unavailable,
)
from statemachine.kernel.public import public
from statemachine.kernel.records import encode
from statemachine.model.jobs import (
    commands as job_commands,
    large_changes,
    plan,
    records as jobs,
    retention,
    tasks,
    views as job_views,
)
from statemachine.model.jobs.plan import JobChange
from statemachine.model.jobs.records import JobRecord, PartialRerun, Phase
from statemachine.model.jobs.retention import Retention
from statemachine.model.jobs.views import JobInfo, TaskInfo, Why
from statemachine.model.services import endpoints
from statemachine.model.services.endpoints import ServiceAddress
from statemachine.runtime.concurrency import off_loop

_UPLOADS_AT_ONCE = 16
_LAST_LINES, _LAST_BYTES, _LAST_OUTPUT_TIMEOUT = 5, 2000, 2.0

JobSources = Job | Source | Iterable[Job | Source]


class Step(msgspec.Struct, frozen=True):
    time: datetime.datetime
    message: str


@public
class TaskStory(TaskInfo, frozen=True):
    """A task, with what it ran and what happened to it. A start and an end are by its node's clock."""

    command: list[str]
    story: list[Step]


class AsyncJobs:
    """A job is named by its name, or by a unique prefix of its ID."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def submit(self, job: Job) -> JobInfo:
        """Start a job. If one of that name has ended, this is its next iteration, and the last one is removed."""
        packed = await off_loop(pack, job)
        with keeping_doubt(self._caller.request_id):
            await self._upload(packed)
        caller, spec = self._caller, packed.spec
        record = await call_or_begin(
            caller,
            lambda: caller.call(job_commands.submit, spec),
            lambda _: caller.read(jobs.resolve, spec.name),
            lambda: (large_changes.begin_jobs, "submit", (encode(spec),)),
        )
        return job_views.summarise(record)

    async def plan(self, jobs: JobSources) -> builtins.list[JobChange]:
        """What `apply` would change, and where tasks would go. It takes a job file, a job, or a list of either."""
        return await self._caller.read(plan.preview, tuple(each.spec for each in await off_loop(_pack_all, jobs)))

    async def apply(self, jobs: JobSources) -> builtins.list[JobChange]:
        """Create or update all of these jobs, or none. It never removes a job, or reruns one that is unchanged.

        A change begins a new iteration, which first stops the tasks of the last.
        """
        packed = await off_loop(_pack_all, jobs)
        wanted = tuple(each.spec for each in packed)
        with keeping_doubt(self._caller.request_id):
            changes = await self._caller.read(plan.preview, wanted)
            for each, change in zip(packed, changes, strict=True):
                if change.action != "none":
                    await self._upload(each)

        async def begun_by(outcome: large_changes.Outcome) -> tuple[tuple[str, int], ...]:
            return outcome.begun

        begun = dict(
            await call_or_begin(
                self._caller,
                lambda: self._caller.call(job_commands.apply, wanted),
                begun_by,
                lambda: (large_changes.begin_jobs, "apply", tuple(map(encode, wanted))),
            )
        )
        if begun:
            await await_effects(self._caller, next(iter(begun)) if len(begun) == 1 else None)
        return [_as_applied(change, begun.get(change.name)) for change in changes]

    async def rerun(self, job: str, *, failed: bool = False, missing: bool = False) -> JobInfo:
        """Start the next iteration of a job that has ended, or that is waiting for its schedule.

        `failed` reruns only the slots that did not succeed, and `missing` those whose node is down or removed. The
        results of the others are kept.
        """
        partial_rerun = PartialRerun(failed, missing) if failed or missing else None
        record = await self._caller.call(job_commands.rerun, job, partial_rerun)
        await await_effects(self._caller, record.name)
        return job_views.summarise(record)

    async def why(self, job: str) -> Why:
        """Why its slots are waiting, or have failed."""
        found = await self._caller.read(job_views.why, job)
        return replace(found, last_output=await self._last_output(found.failed_task)) if found.failed_task else found

    async def rollback(self, job: str) -> JobInfo:
        """Undo a service's update: the one that is under way, or else the last. It rolls as an update does."""
        return job_views.summarise(await self._caller.call(job_commands.rollback, job))

    async def addresses(self, job: str) -> builtins.list[ServiceAddress]:
        """Each port of each healthy task of a service."""
        return await self._caller.read(endpoints.addresses, job)

    async def watch_addresses(self, job: str) -> AsyncGenerator[builtins.list[ServiceAddress], None]:
        """The addresses now, and again whenever they change. It waits out outages."""
        name = (await self._caller.read(jobs.resolve, job)).name
        yield (last := await self.addresses(name))
        async with contextlib.aclosing(self._caller.follow(tasks.serving, name)) as updates:
            async for _ in updates:
                if last != (last := await retry(lambda: self.addresses(name))):
                    yield last

    async def retention(self, *, count: int | None = None, age: float | None = None) -> Retention:
        """How many ended jobs the cluster keeps, and for how many seconds. What is given is set."""
        if count is None and age is None:
            return await self._caller.read(retention.policy)
        return await self._caller.call(retention.set_policy, count, None if age is None else round(age))

    async def fetch(
        self,
        job: str,
        folder: str | os.PathLike[str],
        *,
        patient: bool = False,
        on_missing: Callable[[int, str], object] | None = None,
    ) -> Fetched:
        """Copy each slot's result files into `folder/<slot>/` as the slot ends, until the job has ended.

        `on_missing` is told of each slot whose files can't be had. Without that, `OutputMissing` is raised at the end.
        """
        record = await self._caller.read(jobs.resolve, job)
        if not await self._caller.read(job_views.outputs_of, record.name):
            raise Conflict(f"job {record.name} has no `outputs`, so it has no files to fetch")
        fetcher = Fetcher(self._caller, Path(folder), patient, on_missing or (lambda *_: None))
        async with contextlib.aclosing(self.results(record.name)) as ended:
            fetched = await fetcher.fetch(ended)
        if not fetched.missing:
            with contextlib.suppress(Denied, Unavailable, OutcomeUnknown):  # Then it is only kept for longer.
                await self._caller.anew().call(job_commands.note_fetched, record.name, record.iteration)
        elif on_missing is None:
            slot, cause = min(fetched.missing.items())
            raise OutputMissing(
                f"the files of {len(fetched.missing)} slots are missing, first those of {slot}: {cause}"
            )
        return fetched

    async def inspect(self, job: str) -> JobInfo:
        return await self._caller.read(job_views.inspect_job, job)

    async def list(self) -> builtins.list[JobInfo]:
        found: builtins.list[JobInfo] = []
        while True:
            found += (page := await self._caller.read(job_views.job_page, found[-1].name if found else ""))
            if len(page) < job_views.PAGE:
                return found

    async def stop(self, job: str) -> JobInfo:
        """Start no more slots, stop those that run, and stop its schedule. `wait` returns once they have ended."""
        record = await self._caller.call(job_commands.stop, job)
        await await_effects(self._caller, record.name)
        return job_views.summarise(record)

    async def remove(self, job: str) -> str:
        """Remove a job that has ended, with its tasks' records, and return its name."""
        removed = await self._caller.call(job_commands.remove, job)
        with contextlib.suppress(Unavailable):  # It has committed, and the next leader finishes it.
            async with contextlib.aclosing(self._caller.watch(jobs.jobs, removed.name)) as updates:
                async for rows in updates:
                    if not any(record.removing for record in rows.values()):
                        break
        return removed.name

    async def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """Wait until the job has ended, well or not, and none of its tasks is left.

        For a service, until it is steady, or has stalled.
        """
        unmet = f"job {job} did not end"
        try:
            async with asyncio.timeout(timeout):
                async with contextlib.aclosing(self._records(job)) as records:
                    async for last in records:
                        if last.rollout and not last.state.is_final:
                            unmet = f"service {job} was not healthy"
                        if last.rollout and last.rollout.phase is not Phase.CONVERGING and not last.state.is_final:
                            return await self.inspect(last.name)
        except TimeoutError:
            raise Timeout(f"{unmet} within {timeout:g}s.\nSee `raftctl job why {job}`.") from None
        return job_views.summarise(last)

    async def watch(self, job: str) -> AsyncGenerator[JobInfo, None]:
        """The job now, and again as its counts change, until it has ended."""
        async with contextlib.aclosing(self._records(job)) as records:
            async for record in records:
                yield job_views.summarise(record)

    async def tasks(self, job: str | None = None, *, running: bool = False) -> builtins.list[TaskInfo]:
        """Return the tasks of a job's current iteration, or of all jobs, ordered by slot and attempt.

        With `running`, return only up to 500 of the job's tasks that are on a node and have not ended. That is cheap
        enough to poll, however many slots the job has.
        """
        if running:
            if job is None:
                raise Invalid("`running` lists the tasks of one job, so it needs `job`")
            return await self._caller.read(job_views.live_tasks, job)
        found: builtins.list[TaskInfo] = []
        while True:
            found += (page := await self._caller.read(job_views.task_page, job, found[-1] if found else None))
            if len(page) < job_views.PAGE:
                return found

    async def results(self, job: str) -> AsyncGenerator[TaskInfo, None]:
        """Each slot's last attempt, as the slot ends, until the job has ended."""
        seen = 0
        async with contextlib.aclosing(self._records(job)) as records:
            async for record in records:
                while seen < record.ended:
                    page = await self._caller.read(job_views.ended_page, record.name, record.iteration, seen)
                    if not page:
                        raise NotFound(f"job {record.name} was removed")
                    for task in page:
                        seen += 1
                        yield task

    async def inspect_task(self, task: str) -> TaskStory:
        """A task is named by its ID, or a unique prefix of that."""
        found = await self._caller.read(job_views.story, task)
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

    async def _last_output(self, task: str) -> str | None:
        """Its stderr, or else its stdout."""
        with contextlib.suppress(OutputMissing, NotFound, TimeoutError):
            async with asyncio.timeout(_LAST_OUTPUT_TIMEOUT):
                for stream in ("stderr", "stdout"):
                    end = b""
                    async for data in self.output(task, stream, tail=_LAST_LINES, on_cut=lambda _: None):
                        end = (end + data)[-_LAST_BYTES:]
                    if end:
                        return end.decode(errors="replace")
        return None

    async def _upload(self, packed: Packed) -> None:
        caller, chunks = self._caller.anew(), list(packed.chunks.values())
        try:
            for start in range(0, len(chunks), _UPLOADS_AT_ONCE):
                await asyncio.gather(*(caller.call(blobs.write, each) for each in chunks[start:][:_UPLOADS_AT_ONCE]))
        except OutcomeUnknown:
            raise Unavailable("the job's items and files could not be uploaded, so it was not submitted") from None

    async def _records(self, job: str) -> AsyncGenerator[JobRecord, None]:
        """A job that has ended counts as that only once no change to the jobs before it is still on its way to it."""
        first = await self._caller.read(jobs.resolve, job)
        if first.is_over:
            await await_settled(self._caller, first.name)
            first = await self._caller.read(jobs.resolve, first.name)
        async with contextlib.aclosing(self._caller.watch(jobs.jobs, first.name)) as updates:
            async for rows in updates:
                if (record := rows.get(first.name)) is None:
                    raise NotFound(f"job {first.name} was removed")
                if record.id != first.id or (record.iteration != first.iteration and not record.rollout):
                    raise Conflict(f"job {first.name} ended, and was started again before its result was read")
                if record.passed_over_for and record != first:
                    await await_settled(self._caller, first.name)
                    if record != await retry(lambda: self._caller.read(jobs.resolve, first.name)):
                        continue
                yield record
                if record.is_over:
                    return


class Jobs(Blocking[AsyncJobs]):
    """The blocking form of `AsyncJobs`."""

    submit = blocking(AsyncJobs.submit)
    plan = blocking(AsyncJobs.plan)
    apply = blocking(AsyncJobs.apply)
    rerun = blocking(AsyncJobs.rerun)
    why = blocking(AsyncJobs.why)
    rollback = blocking(AsyncJobs.rollback)
    addresses = blocking(AsyncJobs.addresses)
    watch_addresses = blocking_iterator(AsyncJobs.watch_addresses)
    retention = blocking(AsyncJobs.retention)
    fetch = blocking(AsyncJobs.fetch)
    inspect = blocking(AsyncJobs.inspect)
    list = blocking(AsyncJobs.list)
    stop = blocking(AsyncJobs.stop)
    remove = blocking(AsyncJobs.remove)
    wait = blocking(AsyncJobs.wait)
    tasks = blocking(AsyncJobs.tasks)
    inspect_task = blocking(AsyncJobs.inspect_task)
    watch = blocking_iterator(AsyncJobs.watch)
    results = blocking_iterator(AsyncJobs.results)
    output = blocking_iterator(AsyncJobs.output)


def _pack_all(given: JobSources) -> list[Packed]:
    if isinstance(given, Job):
        return [pack(given)]
    if isinstance(given, str | os.PathLike | io.BufferedIOBase):
        from statemachine.client.jobspec import file as job_file

        return job_file.read(cast(Source, given))
    if not isinstance(given, Iterable) or isinstance(given, io.IOBase):
        raise Invalid(f"{given!r} is neither a Job, the path of a job file, nor such a file opened with mode 'rb'")
    return [packed for each in cast(Iterable[JobSources], given) for packed in _pack_all(each)]


def _as_applied(foreseen: JobChange, iteration: int | None) -> JobChange:
    """Another client, or the first attempt at this, may have come between the preview and the command."""
    if iteration is None:
        return replace(foreseen, action="none", differences=[], stops=0, placements={})
    return replace(foreseen, action="create" if iteration == 1 else "update", iteration=iteration)
