"""`cluster.jobs`: submitting and following batch jobs and services, and reading their output."""

import asyncio
import builtins
import contextlib
import datetime
import io
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import asdict, replace

from statemachine.client.api import exec_sessions
from statemachine.client.api.base import Api, read_pages
from statemachine.client.api.exec_sessions import AsyncExec, Exec
from statemachine.client.api.iterations import ended_slots, follow_iteration, read_tasks
from statemachine.client.api.large_changes import await_effects, call_or_begin
from statemachine.client.api.logs import Stream, TaskNode, read_short_outputs
from statemachine.client.api.results import Fetched, Fetcher
from statemachine.client.files.upload import OnProgress, PreparedJob, UploadProgress, choose_form, uploaded
from statemachine.client.jobspec import export as job_export
from statemachine.client.jobspec.compile import Packed, pack
from statemachine.client.jobspec.export import JobExport
from statemachine.client.jobspec.job import Job
from statemachine.client.jobspec.text_files import Source
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.retry import unknown_if_retrying
from statemachine.client.sync import Blocking, entered, iterate
from statemachine.kernel import blobs
from statemachine.kernel.encoding.records import encode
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
from statemachine.model.jobs import commands as job_commands, large_changes, records as jobs, tasks
from statemachine.model.jobs.archive import history, retention
from statemachine.model.jobs.archive.retention import Retention
from statemachine.model.jobs.queries import exports, plan, views as job_views
from statemachine.model.jobs.queries.plan import JobChange
from statemachine.model.jobs.queries.views import IterationInfo, JobInfo, TaskInfo, Why
from statemachine.model.jobs.records import PartialRerun, Phase
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.services import commands as service_commands, endpoints
from statemachine.model.services.endpoints import ServiceAddress
from statemachine.runtime.concurrency import first_where, off_loop
from transports import timeouts

_UPLOADS_AT_ONCE = 16
_NEXT_RUNS = 3
_LAST_LINES, _LAST_BYTES, _LAST_OUTPUT_TIMEOUT = 5, 2000, 2.0

JobSources = Job | Source | Iterable[Job | Source]


@public
class Step(msgspec.Struct, frozen=True):
    """One event in a task's history."""

    time: datetime.datetime
    message: str


@public
class TaskStory(TaskInfo, frozen=True, kw_only=True):
    """A task, with its command and its history. The times of its start and end come from its node's clock."""

    command: list[str]
    story: list[Step]


@public
class AsyncJobs(Api):
    """Submits, follows and manages jobs. A `job` argument is a job's name, or a unique prefix of its ID.

    Where a method takes `iteration`, the default is the job's current one, or its last run while it is waiting for its
    schedule.
    """

    async def submit(self, job: Job, *, on_progress: Callable[[UploadProgress], object] | None = None) -> JobInfo:
        """Start a job. If a job of that name has ended, this starts its next iteration.

        `on_progress` is called from time to time while large shipped files are read and uploaded.
        """
        caller, packed = self._caller, await off_loop(pack, job)
        if packed.spec.inputs and not (job.after or job.schedule):
            packed = packed._replace(spec=replace(packed.spec, is_one_off=True))
        async with contextlib.AsyncExitStack() as uploads:
            with unknown_if_retrying(caller.request_id):
                spec, chunks, stored = await choose_form(caller, packed, on_progress)
                if stored:
                    await uploads.enter_async_context(uploaded(caller, spec.name, stored, on_progress))
                await self._upload(chunks)
            record = await call_or_begin(
                caller,
                lambda: caller.call(job_commands.submit, spec),
                lambda _: caller.read(jobs.resolve, spec.name),
                lambda: (large_changes.begin_jobs, "submit", (encode(spec),)),
            )
        return job_views.summarise(record)

    async def plan(
        self, jobs: JobSources, *, on_progress: Callable[[UploadProgress], object] | None = None
    ) -> builtins.list[JobChange]:
        """Return what `apply` would change for each of these jobs, and where their tasks would be placed."""
        wanted = tuple(each.spec for each in await self._prepare(jobs, on_progress))
        return await off_loop(_with_next_runs, await self._caller.read(plan.preview, wanted), wanted)

    async def apply(
        self, jobs: JobSources, *, force: bool = False, on_progress: Callable[[UploadProgress], object] | None = None
    ) -> builtins.list[JobChange]:
        """Create or update all of these jobs, or none. No job is removed, and no unchanged job is rerun.

        `jobs` is a `Job`, a job file's path, a job file opened in binary mode, or a list of those. Each change's
        `effect` says how it takes effect. Only with `force` is another user's job replaced while it is running or has a
        schedule. `on_progress` is as for `submit`.
        """

        async def begun_by(outcome: large_changes.Outcome) -> tuple[tuple[str, int], ...]:
            return outcome.begun

        async with contextlib.AsyncExitStack() as uploads:
            with unknown_if_retrying(self._caller.request_id):
                prepared = await self._prepare(jobs, on_progress)
                wanted = tuple(each.spec for each in prepared)
                changes = await self._caller.read(plan.preview, wanted)
                for spec, _, stored in prepared:
                    if stored:  # Even if the job is unchanged, a restored cluster may lack its files.
                        await uploads.enter_async_context(uploaded(self._caller, spec.name, stored, on_progress))
                for each, change in zip(prepared, changes, strict=True):
                    if change.action != "none":
                        await self._upload(each.chunks)
            begun = dict(
                await call_or_begin(
                    self._caller,
                    lambda: self._caller.call(job_commands.force_apply if force else job_commands.apply, wanted),
                    begun_by,
                    lambda: (large_changes.begin_jobs, "force_apply" if force else "apply", tuple(map(encode, wanted))),
                )
            )
        if begun:
            await await_effects(self._caller, next(iter(begun)) if len(begun) == 1 else None)
        applied = [_as_applied(change, begun.get(change.name)) for change in changes]
        return await off_loop(_with_next_runs, applied, wanted)

    async def rerun(
        self, job: str, *, failed: bool = False, missing: bool = False, downstream: bool = False
    ) -> JobInfo:
        """Start the next iteration of a job that has ended, or that is waiting for its schedule.

        `failed` reruns only the slots that did not succeed, and `missing` those whose node is down or removed and whose
        files were never fetched. The results of the other slots are kept. `downstream` then reruns the later stages
        of its pipeline, as a full rerun of a scheduled job always does. A job that has its own schedule, or that runs
        once, is not such a stage.
        """
        caller, partial_rerun = self._caller, PartialRerun(failed, missing) if failed or missing else None
        record = await call_or_begin(
            caller,
            lambda: caller.call(job_commands.rerun_pipeline if downstream else job_commands.rerun, job, partial_rerun),
            lambda _: caller.read(jobs.resolve, job),
            lambda: (large_changes.begin_rerun, job, partial_rerun),
        )
        await await_effects(caller, record.name)
        return job_views.summarise(record)

    async def why(self, job: str, *, iteration: int | None = None) -> Why:
        """Explain why a job's slots are waiting or have failed, with the last output of a task that failed."""
        found = await self._caller.read(job_views.why, history.reference_to(job, iteration))
        return replace(found, last_output=await self._last_output(found.failed_task)) if found.failed_task else found

    async def rollback(self, job: str) -> JobInfo:
        """Undo a service's update in progress, or else its last one. Tasks are replaced as in any update."""
        return job_views.summarise(await self._caller.call(job_commands.rollback, job))

    async def addresses(self, job: str) -> builtins.list[ServiceAddress]:
        """Return the address of each port of each healthy task of a service."""
        return await self._caller.read(endpoints.addresses, job)

    async def watch_addresses(self, job: str) -> AsyncGenerator[builtins.list[ServiceAddress], None]:
        """Yield a service's addresses now, and again whenever they change. It continues through outages."""
        name = (await self._caller.read(jobs.resolve, job)).name
        yield (last := await self.addresses(name))
        async with contextlib.aclosing(self._caller.follow(tasks.serving, name)) as updates:
            async for _ in updates:
                if last != (last := await retry(lambda: self.addresses(name))):
                    yield last

    async def retention(self, *, count: int | None = None, age: float | None = None) -> Retention:
        """Return how many ended jobs the cluster keeps, and for how many seconds, after setting what is given."""
        if count is None and age is None:
            return await self._caller.read(retention.policy)
        return await self._caller.call(retention.set_policy, count, None if age is None else round(age))

    async def fetch(
        self,
        job: str,
        folder: str | os.PathLike[str],
        *,
        iteration: int | None = None,
        patient: bool = False,
        on_missing: Callable[[int, str], object] | None = None,
        on_wait: Callable[[str, str], object] | None = None,
    ) -> Fetched:
        """Copy each slot's result files into `folder/<slot>/` as the slot ends, until the job has ended.

        `on_missing` is called for each slot whose files cannot be fetched. Without it, `OutputMissing` is raised at the
        end. With `patient`, an unreachable node is waited for until the job's `lost_after` has passed, and `on_wait`
        is given its name and state.
        """
        found = await self.inspect(job, iteration=iteration)
        if not await self._caller.read(job_views.outputs_of, history.reference_to(found.name, iteration)):
            raise Conflict(
                f"job {found.name} has no `outputs`, so it has no files to fetch.\n"
                f"Name them with `outputs` or `run --output`. For what it printed, see `raftctl job logs {found.name}`."
            )
        fetcher = Fetcher(self._caller, Path(folder), patient, on_missing or (lambda *_: None), on_wait)
        async with contextlib.aclosing(follow_iteration(self._caller, found.name, found.iteration)) as records:
            fetched = await fetcher.fetch(records)
        if fetched.missing and on_missing is None:
            slot, cause = min(fetched.missing.items())
            raise OutputMissing(
                f"the files of {len(fetched.missing)} slots are missing, first those of {slot}: {cause}"
            )
        return fetched

    async def inspect(self, job: str, *, iteration: int | None = None) -> JobInfo:
        """Return a job's state and the counts of its slots."""
        return await self._caller.read(job_views.inspect_job, history.reference_to(job, iteration))

    async def history(self, job: str) -> builtins.list[IterationInfo]:
        """Return a job's current iteration and the earlier ones that it has kept, newest first."""
        return await read_pages(
            lambda last: self._caller.read(job_views.history_page, job, last.iteration if last else None),
            job_views.PAGE,
        )

    async def list(
        self, *, active: bool = False, failed: bool = False, user: str | None = None, newest_first: bool = False
    ) -> builtins.list[JobInfo]:
        """Return the jobs, ordered by name unless `newest_first` is set.

        `active` keeps only those that have not ended, `failed` those that have failed or have failed slots, and `user`
        those that this user submitted or applied.
        """
        every: builtins.list[JobInfo] = await read_pages(
            lambda last: self._caller.read(job_views.job_page, last.name if last else ""), job_views.PAGE
        )
        found = [job for job in every if is_selected(job, active, failed, user)]
        if newest_first:
            found.sort(key=lambda job: -job.submitted_at.timestamp() if job.submitted_at else 0)
        return found

    async def export(self, job: str, *, webhooks: bool = True) -> JobExport:
        """Return a job file that `apply` finds unchanged. It names the shipped files, and does not hold them.

        It has no secret's value. The URLs of webhooks are shown only to an admin, and to nobody without `webhooks`.
        """
        spec = await self._caller.read(exports.spec_without_webhooks, job)
        if webhooks and any(rule.url for rule in spec.notify):
            with contextlib.suppress(Denied):
                spec = await self._caller.read(exports.spec_with_webhooks, spec.name)
        items, size = builtins.list[str](), 0
        for chunk in spec.items:
            data = await self._caller.read(exports.item_chunk, spec.name, chunk.address)
            job_export.check_size(spec.name, size := size + len(data))
            items += data.decode().split("\0")
        return await off_loop(job_export.export, spec, items)

    async def scale(self, job: str, replicas: int) -> JobInfo:
        """Change a running service's number of replicas, until its job file is next applied."""
        return job_views.summarise(await self._caller.call(service_commands.scale, job, replicas))

    async def restart_task(self, task: str) -> TaskInfo:
        """Begin to replace one task of a service, as an update would. Return the old task."""
        return await self._caller.call(service_commands.restart_task, task)

    async def stop(self, job: str) -> JobInfo:
        """Stop a job's tasks and its schedule, and start no more slots. Use `wait` to wait for the tasks to end."""
        record = await self._caller.call(job_commands.stop, job)
        await await_effects(self._caller, record.name)
        return job_views.summarise(record)

    async def remove(self, job: str, *, iteration: int | None = None) -> str:
        """Remove a job that has ended, with its history, or only one earlier `iteration`. Return the job's name."""
        if iteration is not None:
            return await self._caller.call(history.remove_iteration, job, iteration)
        removed = await self._caller.call(job_commands.remove, job)
        with contextlib.suppress(Unavailable):  # The removal has committed, and the next leader finishes it.
            updates = self._caller.watch(jobs.jobs, removed.name)
            await first_where(updates, lambda rows: not any(record.removing for record in rows.values()))
        return removed.name

    async def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """Wait until a job has ended, successfully or not, and none of its tasks is left.

        For a service, wait until it is steady or has stalled. Raises `Timeout` after `timeout` seconds. For an
        applied job that retention has removed, return how it had ended, with the `reason_code` "expired".
        """
        unmet = f"job {job} did not end"
        try:
            records = follow_iteration(self._caller, job, through_restarts=True)
            async with timeouts.Limit(timeout), contextlib.aclosing(records):
                async for last in records:
                    if last.rollout and not last.state.is_final:
                        unmet = f"service {job} was not healthy"
                    if last.rollout and last.rollout.phase is not Phase.CONVERGING and not last.state.is_final:
                        return await self.inspect(last.name)
        except TimeoutError:
            raise Timeout(f"{unmet} within {timeout:g}s.\nSee `raftctl job why {job}`.") from None
        except NotFound:
            with contextlib.suppress(Invalid, Denied):  # A gateway of release 0.1 remembers no such job.
                if gone := await self._caller.read(job_views.expired_job, job):
                    return gone
            raise
        with contextlib.suppress(NotFound, Unavailable):  # The result is known, and only its times are missing.
            if (found := await self.inspect(last.name)).iteration == last.iteration and found.state.is_final:
                return found
        return job_views.summarise(last)

    async def watch(self, job: str) -> AsyncGenerator[JobInfo, None]:
        """Yield a job's state now, and again whenever its counts change, until it has ended."""
        async with contextlib.aclosing(follow_iteration(self._caller, job, through_restarts=True)) as records:
            async for record in records:
                yield job_views.summarise(record)

    async def tasks(
        self, job: str | None = None, *, iteration: int | None = None, slot: int | None = None, running: bool = False
    ) -> builtins.list[TaskInfo]:
        """Return the tasks of a job, of one of its slots, or of all jobs, ordered by slot and attempt.

        With `running`, return only up to 500 of the job's tasks that are on a node, and have not ended or been told to
        stop. That is cheap enough to poll, however many slots the job has.
        """
        if job is None:
            if running or iteration is not None or slot is not None:
                raise Invalid("`running`, `iteration` and `slot` select tasks of one job, so they need `job`")
            return await read_tasks(self._caller, None)
        reference = history.reference_to(job, iteration)
        if running:
            return [
                task for task in await self._caller.read(job_views.live_tasks, reference) if slot in (None, task.slot)
            ]
        return await read_tasks(self._caller, reference, slot)

    async def results(self, job: str, *, iteration: int | None = None) -> AsyncGenerator[TaskInfo, None]:
        """Yield each slot's last attempt as the slot ends, until the job has ended.

        Without `iteration`, this waits for the next run of a job that is waiting for its schedule, as `wait` does.
        """
        async with contextlib.aclosing(follow_iteration(self._caller, job, iteration)) as records:
            async for task in ended_slots(self._caller, records):
                yield task

    async def inspect_task(self, task: str) -> TaskStory:
        """Return a task with its history. `task` is its ID, or a unique prefix of the ID."""
        found = await self._caller.read(job_views.story, task)
        steps = [Step(datetime.datetime.fromtimestamp(time, datetime.UTC), message) for time, message in found.steps]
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
        on_wait: Callable[[str, str], object] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yield the output of a task or its sidecar, or its last `tail` lines. With `follow`, go on until it ends.

        Raises `OutputMissing` if the task's node is unreachable; with `patient` or `follow`, only once the job's
        `lost_after` has passed. `on_wait` is given the name and state of a node that is waited for. If part of the
        output was dropped, `on_cut` is called. Without `on_cut`, `OutputMissing` is raised after the last byte.
        """
        node = TaskNode(self._caller, task, patient=patient or follow, sidecar=sidecar, on_wait=on_wait)
        return node.stream(stream, follow=follow, tail=tail, on_cut=on_cut)

    async def short_outputs(self, tasks: Iterable[TaskInfo], stream: Stream = "stdout") -> dict[str, bytes]:
        """Return the whole output, by task ID, of those of these tasks that have ended and wrote at most 16 KiB.

        That is much quicker than `output` for many tasks. A task whose output cannot be had at once is left out too, so
        call `output` for each one that is missing.
        """
        return await read_short_outputs(self._caller, tasks, stream)

    def exec(
        self, task: str, command: Sequence[str] | str, *, terminal: tuple[int, int] | None = None, term: str = "xterm"
    ) -> contextlib.AbstractAsyncContextManager[AsyncExec]:
        """Run a command in a running task during the block, with the task's user, directory, variables and limits.

        A string runs under /bin/sh -c. `terminal` gives it a terminal of that many rows and columns, of type `term`.
        """
        return exec_sessions.start(self._caller.without_request_id(), task, command, terminal, term)

    async def _last_output(self, task: str) -> str | None:
        """Return the end of a task's stderr, or else of its stdout, or None if neither can be read quickly."""
        with contextlib.suppress(OutputMissing, NotFound, Denied, TimeoutError):
            async with timeouts.Limit(_LAST_OUTPUT_TIMEOUT):
                for stream in ("stderr", "stdout"):
                    end = b""
                    async for data in self.output(task, stream, tail=_LAST_LINES, on_cut=lambda _: None):
                        end = (end + data)[-_LAST_BYTES:]
                    if end:
                        return end.decode(errors="replace")
        return None

    async def _prepare(self, jobs: JobSources, on_progress: OnProgress | None) -> builtins.list[PreparedJob]:
        return [await choose_form(self._caller, each, on_progress) for each in await off_loop(_pack_all, jobs)]

    async def _upload(self, by_address: dict[str, bytes]) -> None:
        """Store the chunks that hold a job's items and small files, before the job that refers to them is submitted."""
        caller, chunks = self._caller.without_request_id(), list(by_address.values())
        try:
            for start in range(0, len(chunks), _UPLOADS_AT_ONCE):
                await asyncio.gather(*(caller.call(blobs.write, each) for each in chunks[start:][:_UPLOADS_AT_ONCE]))
        except OutcomeUnknown:
            raise Unavailable("the job's items and files could not be uploaded, so it was not submitted") from None


@public
class Jobs(Blocking[AsyncJobs]):
    """The blocking form of `AsyncJobs`."""

    def exec(
        self, task: str, command: Sequence[str] | str, *, terminal: tuple[int, int] | None = None, term: str = "xterm"
    ) -> contextlib.AbstractContextManager[Exec]:
        """Run a command in a running task during the block, with the task's user, directory, variables and limits.

        A string runs under /bin/sh -c. `terminal` gives it a terminal of that many rows and columns, of type `term`.
        """
        return self._exec(self._inner.exec(task, command, terminal=terminal, term=term))

    @contextlib.contextmanager
    def _exec(self, session: contextlib.AbstractAsyncContextManager[AsyncExec]) -> Iterator[Exec]:
        with entered(self._runner, session) as process:
            yield Exec(self._runner, process)

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncJobs`.

    def submit(self, job: Job, *, on_progress: Callable[[UploadProgress], object] | None = None) -> JobInfo:
        """Start a job. If a job of that name has ended, this starts its next iteration.

        `on_progress` is called from time to time while large shipped files are read and uploaded.
        """
        return self._runner.run(lambda: self._inner.submit(job, on_progress=on_progress))

    def plan(
        self, jobs: JobSources, *, on_progress: Callable[[UploadProgress], object] | None = None
    ) -> builtins.list[JobChange]:
        """Return what `apply` would change for each of these jobs, and where their tasks would be placed."""
        return self._runner.run(lambda: self._inner.plan(jobs, on_progress=on_progress))

    def apply(
        self, jobs: JobSources, *, force: bool = False, on_progress: Callable[[UploadProgress], object] | None = None
    ) -> builtins.list[JobChange]:
        """Create or update all of these jobs, or none. No job is removed, and no unchanged job is rerun.

        `jobs` is a `Job`, a job file's path, a job file opened in binary mode, or a list of those. Each change's
        `effect` says how it takes effect. Only with `force` is another user's job replaced while it is running or has a
        schedule. `on_progress` is as for `submit`.
        """
        return self._runner.run(lambda: self._inner.apply(jobs, force=force, on_progress=on_progress))

    def rerun(self, job: str, *, failed: bool = False, missing: bool = False, downstream: bool = False) -> JobInfo:
        """Start the next iteration of a job that has ended, or that is waiting for its schedule.

        `failed` reruns only the slots that did not succeed, and `missing` those whose node is down or removed and whose
        files were never fetched. The results of the other slots are kept. `downstream` then reruns the later stages
        of its pipeline, as a full rerun of a scheduled job always does. A job that has its own schedule, or that runs
        once, is not such a stage.
        """
        return self._runner.run(lambda: self._inner.rerun(job, failed=failed, missing=missing, downstream=downstream))

    def why(self, job: str, *, iteration: int | None = None) -> Why:
        """Explain why a job's slots are waiting or have failed, with the last output of a task that failed."""
        return self._runner.run(lambda: self._inner.why(job, iteration=iteration))

    def rollback(self, job: str) -> JobInfo:
        """Undo a service's update in progress, or else its last one. Tasks are replaced as in any update."""
        return self._runner.run(lambda: self._inner.rollback(job))

    def addresses(self, job: str) -> builtins.list[ServiceAddress]:
        """Return the address of each port of each healthy task of a service."""
        return self._runner.run(lambda: self._inner.addresses(job))

    def watch_addresses(self, job: str) -> Generator[builtins.list[ServiceAddress], None, None]:
        """Yield a service's addresses now, and again whenever they change. It continues through outages."""
        return iterate(self._runner, self._inner.watch_addresses(job))

    def retention(self, *, count: int | None = None, age: float | None = None) -> Retention:
        """Return how many ended jobs the cluster keeps, and for how many seconds, after setting what is given."""
        return self._runner.run(lambda: self._inner.retention(count=count, age=age))

    def fetch(
        self,
        job: str,
        folder: str | os.PathLike[str],
        *,
        iteration: int | None = None,
        patient: bool = False,
        on_missing: Callable[[int, str], object] | None = None,
        on_wait: Callable[[str, str], object] | None = None,
    ) -> Fetched:
        """Copy each slot's result files into `folder/<slot>/` as the slot ends, until the job has ended.

        `on_missing` is called for each slot whose files cannot be fetched. Without it, `OutputMissing` is raised at the
        end. With `patient`, an unreachable node is waited for until the job's `lost_after` has passed, and `on_wait`
        is given its name and state.
        """
        return self._runner.run(
            lambda: self._inner.fetch(
                job, folder, iteration=iteration, patient=patient, on_missing=on_missing, on_wait=on_wait
            )
        )

    def inspect(self, job: str, *, iteration: int | None = None) -> JobInfo:
        """Return a job's state and the counts of its slots."""
        return self._runner.run(lambda: self._inner.inspect(job, iteration=iteration))

    def history(self, job: str) -> builtins.list[IterationInfo]:
        """Return a job's current iteration and the earlier ones that it has kept, newest first."""
        return self._runner.run(lambda: self._inner.history(job))

    def list(
        self, *, active: bool = False, failed: bool = False, user: str | None = None, newest_first: bool = False
    ) -> builtins.list[JobInfo]:
        """Return the jobs, ordered by name unless `newest_first` is set.

        `active` keeps only those that have not ended, `failed` those that have failed or have failed slots, and `user`
        those that this user submitted or applied.
        """
        return self._runner.run(
            lambda: self._inner.list(active=active, failed=failed, user=user, newest_first=newest_first)
        )

    def export(self, job: str, *, webhooks: bool = True) -> JobExport:
        """Return a job file that `apply` finds unchanged. It names the shipped files, and does not hold them.

        It has no secret's value. The URLs of webhooks are shown only to an admin, and to nobody without `webhooks`.
        """
        return self._runner.run(lambda: self._inner.export(job, webhooks=webhooks))

    def scale(self, job: str, replicas: int) -> JobInfo:
        """Change a running service's number of replicas, until its job file is next applied."""
        return self._runner.run(lambda: self._inner.scale(job, replicas))

    def restart_task(self, task: str) -> TaskInfo:
        """Begin to replace one task of a service, as an update would. Return the old task."""
        return self._runner.run(lambda: self._inner.restart_task(task))

    def stop(self, job: str) -> JobInfo:
        """Stop a job's tasks and its schedule, and start no more slots. Use `wait` to wait for the tasks to end."""
        return self._runner.run(lambda: self._inner.stop(job))

    def remove(self, job: str, *, iteration: int | None = None) -> str:
        """Remove a job that has ended, with its history, or only one earlier `iteration`. Return the job's name."""
        return self._runner.run(lambda: self._inner.remove(job, iteration=iteration))

    def wait(self, job: str, timeout: float | None = None) -> JobInfo:
        """Wait until a job has ended, successfully or not, and none of its tasks is left.

        For a service, wait until it is steady or has stalled. Raises `Timeout` after `timeout` seconds. For an
        applied job that retention has removed, return how it had ended, with the `reason_code` "expired".
        """
        return self._runner.run(lambda: self._inner.wait(job, timeout))

    def watch(self, job: str) -> Generator[JobInfo, None, None]:
        """Yield a job's state now, and again whenever its counts change, until it has ended."""
        return iterate(self._runner, self._inner.watch(job))

    def tasks(
        self, job: str | None = None, *, iteration: int | None = None, slot: int | None = None, running: bool = False
    ) -> builtins.list[TaskInfo]:
        """Return the tasks of a job, of one of its slots, or of all jobs, ordered by slot and attempt.

        With `running`, return only up to 500 of the job's tasks that are on a node, and have not ended or been told to
        stop. That is cheap enough to poll, however many slots the job has.
        """
        return self._runner.run(lambda: self._inner.tasks(job, iteration=iteration, slot=slot, running=running))

    def results(self, job: str, *, iteration: int | None = None) -> Generator[TaskInfo, None, None]:
        """Yield each slot's last attempt as the slot ends, until the job has ended.

        Without `iteration`, this waits for the next run of a job that is waiting for its schedule, as `wait` does.
        """
        return iterate(self._runner, self._inner.results(job, iteration=iteration))

    def inspect_task(self, task: str) -> TaskStory:
        """Return a task with its history. `task` is its ID, or a unique prefix of the ID."""
        return self._runner.run(lambda: self._inner.inspect_task(task))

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
        on_wait: Callable[[str, str], object] | None = None,
    ) -> Generator[bytes, None, None]:
        """Yield the output of a task or its sidecar, or its last `tail` lines. With `follow`, go on until it ends.

        Raises `OutputMissing` if the task's node is unreachable; with `patient` or `follow`, only once the job's
        `lost_after` has passed. `on_wait` is given the name and state of a node that is waited for. If part of the
        output was dropped, `on_cut` is called. Without `on_cut`, `OutputMissing` is raised after the last byte.
        """
        return iterate(
            self._runner,
            self._inner.output(
                task, stream, sidecar=sidecar, follow=follow, tail=tail, patient=patient, on_cut=on_cut, on_wait=on_wait
            ),
        )

    def short_outputs(self, tasks: Iterable[TaskInfo], stream: Stream = "stdout") -> dict[str, bytes]:
        """Return the whole output, by task ID, of those of these tasks that have ended and wrote at most 16 KiB.

        That is much quicker than `output` for many tasks. A task whose output cannot be had at once is left out too, so
        call `output` for each one that is missing.
        """
        return self._runner.run(lambda: self._inner.short_outputs(tasks, stream))


def is_selected(job: JobInfo, active: bool, failed: bool, user: str | None) -> bool:
    """Return whether a job passes the filters of `AsyncJobs.list`."""
    has_failed = job.state == "failed" or bool(job.failed)
    return not (active and job.state.is_final) and (has_failed or not failed) and user in (None, job.user)


def _pack_all(given: JobSources) -> list[Packed]:
    if isinstance(given, Job):
        return [pack(given)]
    if isinstance(given, str | os.PathLike | io.BufferedIOBase):
        from statemachine.client.jobspec import file as job_file

        return job_file.read(cast(Source, given))
    if not isinstance(given, Iterable) or isinstance(given, io.IOBase):
        raise Invalid(f"{given!r} is neither a Job, the path of a job file, nor such a file opened with mode 'rb'")
    return [packed for each in cast(Iterable[JobSources], given) for packed in _pack_all(each)]


def _with_next_runs(changes: list[JobChange], specs: Iterable[JobSpec]) -> list[JobChange]:
    """Add the next due times to the change of each job that has an active schedule, by this machine's clock."""
    now = time.time()

    def next_runs(spec: JobSpec, change: JobChange) -> list[datetime.datetime]:
        if spec.schedule is None or change.schedule_stopped:
            return []
        from statemachine.client.jobspec import cron

        return cron.next_times(spec.schedule, now, _NEXT_RUNS)

    return [replace(change, next_runs=next_runs(spec, change)) for spec, change in zip(specs, changes, strict=True)]


def _as_applied(previewed: JobChange, iteration: int | None) -> JobChange:
    """Correct a previewed change with the iteration that `apply` really began, or None if it began none.

    The two differ if another client, or an earlier attempt at the same request, came between preview and command.
    """
    if iteration is None:
        return replace(previewed, action="none", effect=None, differences=[], stops=0, placements={})
    is_new = iteration == 1 and (previewed.action == "create" or previewed.iteration == 0)
    return replace(previewed, action="create" if is_new else "update", iteration=iteration)
