"""Changes to jobs that are too large for one command, such as applying a thousand jobs or a scheduled run of them.

A client first sends the ordinary command. If that is refused as too large, the client begins a change here, and then
polls its `outcome`. A leader hook runs the ordinary command's checks a slice at a time, and either ends the change with
their error or accepts it. The hook then proposes a few jobs in each command, and finally proposes `end`.

These stay true throughout:

- Only one change is in progress at a time (`change_record.py`). Other commands that define or remove jobs are refused
  meanwhile, so the result of the checks stays valid.
- A change takes effect in full or not at all. No job is touched until all checks have passed, and nothing can refuse
  the change after that, not even the quota.
- Progress is in the replicated record, so a new leader continues where the last one stopped.
- No job starts on the strength of a half-applied pipeline, because dependency reviews wait until the change ends.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from statemachine.kernel import App, AsyncLeadership, Record, Steps, Transaction, View, blobs, errors
from statemachine.kernel.errors import Invalid, NotFound, Rejected, TooLarge
from statemachine.kernel.hooks import read_in_slices
from statemachine.kernel.steps import T
from statemachine.kernel.views import room_left
from statemachine.model.cluster import upgrades
from statemachine.model.disks import provisioning, records as disks
from statemachine.model.jobs import change_record, commands, dependencies, records as jobs, schedules, secrets
from statemachine.model.jobs.change_record import LargeChange
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.services import endpoints

app = App("raftctl.large_changes")


_OUTCOMES_KEPT = 64
_JOB_BYTES, _EDGE_BYTES = 300, 24
"""Approximate sizes in the state, without names: `_JOB_BYTES` of a job's record, `_EDGE_BYTES` of a dependency."""
_decode_spec = msgspec.msgpack.Decoder(JobSpec).decode


class SubmittedSpecs(Record):
    """The jobs of a large `apply` or `submit`."""

    specs: tuple[bytes, ...]
    """The specs, still encoded, so that the command which stores them need not decode them."""


class Outcome(Record):
    """How a large change ended. `begun` has the name and the new iteration of each job that it began."""

    begun: tuple[tuple[str, int], ...] = ()
    volume: str | None = None
    """The ID of the volume of the disk that the change removed, if it removed one."""
    error: tuple[int, str] | None = None
    """The error that refused the change, in the form that `errors.to_wire` returns."""


_submitted = app.table("submitted", SubmittedSpecs)
"""The table that holds the job specs of the large change in progress, under the empty key."""
_outcomes = app.table("outcomes", Outcome, key=int)
"""The outcomes of the latest changes that clients began, keyed by the change's ID."""


@app.command(name="begin_jobs", role="operator")
def begin_jobs(tx: Transaction, kind: Literal["apply", "submit"], specs: tuple[bytes, ...]) -> int:
    """Begin a large `apply` or `submit` of these encoded specs, and return the change's ID."""
    upgrades.require(tx, "a change of this size")
    commands.check_count(len(specs))
    change = change_record.start(tx, kind)
    tx.put(_submitted, "", SubmittedSpecs(specs))
    blobs.hold(tx, app.name)
    return change


@app.command(name="begin_removal", role="operator", quota=False)
def begin_removal(tx: Transaction, kind: Literal["remove_secret", "remove_disk"], name: str) -> int:
    """Begin to remove a secret or a disk whose users take too long to search for. Return the change's ID."""
    upgrades.require(tx, "a change of this size")
    (secrets.require if kind == "remove_secret" else disks.resolve)(tx, name)
    return change_record.start(tx, kind, name)


@app.query(name="outcome", role="operator")
def outcome(view: View, change_id: int) -> Outcome | None:
    """Return how a large change ended, or None while it is in progress."""
    if (change := change_record.current(view)) and change.id == change_id:
        return None
    if (found := view.get(_outcomes, change_id)) is None:
        raise NotFound("the cluster no longer remembers how that change ended")
    return found


@app.command(name="define_jobs", quota=False)
def define_jobs(tx: Transaction, change_id: int, specs: tuple[JobSpec, ...]) -> None:
    """Begin some of the jobs of an `apply` or a `submit` that has passed its checks."""
    change = _require(tx, change_id)
    for spec in specs:  # The checks showed that any job which holds one of these ports gives it up in this change.
        endpoints.free_ports_for(tx, spec)
    begun = commands.define(tx, specs, "it was applied" if change.kind == "apply" else "it was submitted")
    for job in begun if change.was_restored else ():
        if not (job.asleep or job.rollout):
            commands.stop_iteration(tx, job)
    dependencies.review(tx, [job.name for job in begun])
    more = tuple((job.name, job.iteration) for job in begun)
    change_record.save(tx, replace(change, is_accepted=True, begun=change.begun + more))


@app.command(name="decide_run", quota=False)
def decide_run(tx: Transaction, change_id: int, is_busy: bool) -> None:
    """Accept a scheduled run, or end it because the pipeline is still running."""
    change = _require(tx, change_id)
    if schedules.settle_overlap(tx, change.name, is_busy):
        change_record.save(tx, replace(change, is_accepted=True))
    else:
        end(tx, change_id, None)


@app.command(name="run_jobs", quota=False)
def run_jobs(tx: Transaction, change_id: int, names: tuple[str, ...]) -> None:
    """Begin some of the jobs of a scheduled run. The leader passes them in order of their names."""
    change = _require(tx, change_id)
    schedules.run(tx, change.name, names)
    change_record.save(tx, replace(change, last_run=names[-1]))


@app.command(name="end", quota=False)
def end(tx: Transaction, change_id: int, error: tuple[int, str] | None) -> None:
    """End the large change, and store its outcome.

    If a removal ends with no error, the leader has found that no job uses the secret or the disk, and this deletes it.
    """
    change = _require(tx, change_id)
    volume = None
    if error is None and change.kind == "remove_secret":
        tx.delete(secrets.secrets, change.name)
    elif error is None and change.kind == "remove_disk":
        volume = provisioning.delete(tx, change.name)
    tx.delete(change_record.changes, "")
    tx.delete(_submitted, "")
    blobs.end_hold(tx, app.name)
    if change.kind != "run_schedule":
        tx.put(_outcomes, change.id, Outcome(change.begun, volume, error))
        for old in [key for key, _ in tx.items(_outcomes)][:-_OUTCOMES_KEPT]:
            tx.delete(_outcomes, old)


def carry_over_restore(tx: Transaction) -> None:
    """Settle the large change and the dependency reviews that were in progress in a restored state.

    The lost history may have run the remaining jobs already. So a change continues only if it has begun some jobs, and
    the batch jobs that it still defines are stopped at once. Any other change ends with an error.
    """
    for name, _ in tx.items(dependencies.reviews):
        tx.delete(dependencies.reviews, name)
    if (change := change_record.current(tx)) and change.begun:
        change_record.save(tx, replace(change, was_restored=True))
    elif change:
        end(tx, change.id, (errors.number_of(errors.Conflict), "the cluster was restored before the change was made"))


@app.while_leader
async def carry_out_changes(leader: AsyncLeadership) -> None:
    """Check and carry out each large change, or end it with the error that its checks raise."""
    async for _ in leader.changes(change_record.changes):
        if change := change_record.current(leader.view):
            try:
                await _carry_out(leader, change)
            except Rejected as error:
                await leader.call(end, change.id, errors.to_wire(error))


async def _carry_out(leader: AsyncLeadership, change: LargeChange) -> None:
    match change.kind:
        case "apply" | "submit":
            specs = await read_in_slices(leader, _specs_to_define, change)
            for batch in batches(specs, lambda spec: commands.writes_for(leader.view, spec)):
                await leader.call(define_jobs, change.id, batch)
        case "run_schedule":
            names, is_busy = await read_in_slices(leader, schedules.read_pipeline, change.name)
            if not change.is_accepted:
                await leader.call(decide_run, change.id, is_busy)
                if change_record.current(leader.view) != replace(change, is_accepted=True):
                    return
            left = sorted(name for name in names if name > change.last_run)
            for some in batches(left, lambda name: schedules.writes_for(leader.view, name)):
                await leader.call(run_jobs, change.id, some)
        case "remove_secret":
            await read_in_slices(leader, secrets.check_unused, change.name)
        case "remove_disk":
            await read_in_slices(leader, provisioning.check_unused, change.name)
    await leader.call(end, change.id, None)


def _specs_to_define(view: View, change: LargeChange) -> Steps[list[JobSpec]]:
    """Return the change's specs whose iterations have not begun. Validate them, unless the change was accepted."""
    wanted, submitted = [], view.get(_submitted, "")
    assert submitted is not None
    for encoded in submitted.specs:
        try:
            wanted.append(_decode_spec(encoded))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Invalid(f"a job is malformed: {error}") from None
        yield
    changed = yield from commands.differing(view, wanted)
    if change.kind == "submit":
        changed = wanted
    if change.is_accepted:
        begun = dict(change.begun)
        return [spec for spec in changed if spec.name not in begun]
    for spec in changed if change.kind == "submit" else ():
        commands.require_ended(view, spec.name)
    yield from commands.check(view, changed)
    yield from schedules.check_limit(view, changed)
    yield from _check_storage(view, changed)
    return changed


def _check_storage(view: View, specs: Sequence[JobSpec]) -> Steps[None]:
    """Raise an error if a spec's blobs are missing, or if storing the specs would exceed the quota.

    An ordinary command finds these faults as it writes, and is rolled back. A large change cannot be rolled back.
    """
    growth = 0
    for spec in specs:
        blobs.require(view, spec.chunks())
        added = set(spec.after).difference(dependencies.upstream(view, spec.name))
        growth += len(msgspec.msgpack.encode(spec)) + _JOB_BYTES * (view.get(jobs.jobs, spec.name) is None)
        growth += sum(_EDGE_BYTES + 2 * len(earlier + spec.name) for earlier in added)
        yield
    submitted = view.get(_submitted, "") or SubmittedSpecs(())
    if growth > room_left(view) + sum(map(len, submitted.specs)):
        raise TooLarge(
            "these jobs would take the cluster's state past its quota.\n"
            "Remove keys or jobs, or raise it with `raftctl config set quota`."
        )


def batches(items: Iterable[T], writes: Callable[[T], int]) -> Iterator[tuple[T, ...]]:
    """Split the items into groups that each write few enough rows for one command."""
    batch: list[T] = []
    total = 0
    for item in items:
        if (total := total + (more := writes(item))) > change_record.MAX_WRITES and batch:
            yield tuple(batch)
            batch, total = [], more
        batch.append(item)
    if batch:
        yield tuple(batch)


def _require(view: View, change_id: int) -> LargeChange:
    if (change := change_record.current(view)) is None or change.id != change_id:
        raise NotFound("that change is not under way")
    return change
