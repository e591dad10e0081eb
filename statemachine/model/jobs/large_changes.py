"""Changes to jobs that are too large for one command, such as applying a thousand jobs, or a scheduled run of them.

A client first sends the ordinary command. If that is refused as too large, it begins a change here, and then asks for
its `outcome`. One change is under way at a time (`job_changes.py`), which keeps the jobs' definitions still. The leader
runs the ordinary command's checks, a slice at a time, and either ends the change with their error or accepts it.
Nothing can refuse a change after that, so it takes effect whole or not at all. The leader then proposes a few jobs in
each command. If it fails, the next one goes on from the change's record.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from statemachine.kernel import blobs, errors
from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid, NotFound, Rejected, TooLarge
from statemachine.kernel.hooks import AsyncLeadership, read_in_slices
from statemachine.kernel.records import Record
from statemachine.kernel.steps import Steps, T
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View, room_left
from statemachine.model.cluster import upgrades
from statemachine.model.disks import provisioning, records as disks
from statemachine.model.jobs import change_record, commands, dependencies, records as jobs, schedules, secrets
from statemachine.model.jobs.change_record import LargeChange
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.services import endpoints

app = App("raftctl.large_changes")


_OUTCOMES_KEPT = 64
_JOB_BYTES, _EDGE_BYTES = 300, 24
"""About what a job's record and an edge take in the state, apart from the names in them."""
_decode_spec = msgspec.msgpack.Decoder(JobSpec).decode


class Submitted(Record):
    specs: tuple[bytes, ...]
    """Encoded, so that storing them takes no look inside."""


class Outcome(Record):
    begun: tuple[tuple[str, int], ...] = ()
    volume: str | None = None
    """Of a disk that was removed."""
    error: tuple[int, str] | None = None
    """The code and the message of the error that refused the change."""


_submitted = app.table("submitted", Submitted)
"""The jobs of the change that is under way."""
_outcomes = app.table("outcomes", Outcome, key=int)
"""Of the last changes that clients began, by ID."""


@app.command(name="begin_jobs", role="operator")
def begin_jobs(tx: Transaction, kind: Literal["apply", "submit"], specs: tuple[bytes, ...]) -> int:
    """Returns the change's ID."""
    upgrades.require(tx, "a change of this size")
    commands.check_count(len(specs))
    change = change_record.start(tx, kind)
    tx.put(_submitted, "", Submitted(specs))
    blobs.hold(tx, app.name)
    return change


@app.command(name="begin_removal", role="operator", quota=False)
def begin_removal(tx: Transaction, kind: Literal["remove_secret", "remove_disk"], name: str) -> int:
    """Returns the change's ID."""
    upgrades.require(tx, "a change of this size")
    (secrets.require if kind == "remove_secret" else disks.resolve)(tx, name)
    return change_record.start(tx, kind, name)


@app.query(name="outcome", role="operator")
def outcome(view: View, change_id: int) -> Outcome | None:
    """None while the change is under way."""
    if (change := change_record.current(view)) and change.id == change_id:
        return None
    if (found := view.get(_outcomes, change_id)) is None:
        raise NotFound("the cluster no longer remembers how that change ended")
    return found


@app.command(name="define_jobs", quota=False)
def define_jobs(tx: Transaction, change_id: int, specs: tuple[JobSpec, ...]) -> None:
    """Begin some of the jobs of an `apply` or a `submit` that has passed its checks."""
    change = _require(tx, change_id)
    for spec in specs:  # The checks have shown that a job which has one of its ports gives that up in this change.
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
    """Begin some of the jobs of a scheduled run, in order of their names."""
    change = _require(tx, change_id)
    schedules.run(tx, change.name, names)
    change_record.save(tx, replace(change, last_run=names[-1]))


@app.command(name="end", quota=False)
def end(tx: Transaction, change_id: int, error: tuple[int, str] | None) -> None:
    """With no error, this also removes the secret or the disk, which the leader has found that no job uses."""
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
    """The old history may have run the rest of the jobs. So only a half-made `apply` goes on, and it stops its jobs."""
    for name, _ in tx.items(dependencies.reviews):
        tx.delete(dependencies.reviews, name)
    if (change := change_record.current(tx)) and change.begun:
        change_record.save(tx, replace(change, was_restored=True))
    elif change:
        end(tx, change.id, (errors.number_of(errors.Conflict), "the cluster was restored before the change was made"))


@app.while_leader
async def carry_out_changes(leader: AsyncLeadership) -> None:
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
    """The specs that are yet to be begun. They are checked, unless the change has been accepted."""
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
    """An ordinary command finds these faults as it writes, and is rolled back. A large change can't be."""
    growth = 0
    for spec in specs:
        blobs.require(view, spec.chunks())
        added = set(spec.after).difference(dependencies.upstream(view, spec.name))
        growth += len(msgspec.msgpack.encode(spec)) + _JOB_BYTES * (view.get(jobs.jobs, spec.name) is None)
        growth += sum(_EDGE_BYTES + 2 * len(earlier + spec.name) for earlier in added)
        yield
    submitted = view.get(_submitted, "") or Submitted(())
    if growth > room_left(view) + sum(map(len, submitted.specs)):
        raise TooLarge(
            "these jobs would take the cluster's state past its quota.\n"
            "Remove keys or jobs, or raise it with `raftctl config set quota`."
        )


def batches(items: Iterable[T], writes: Callable[[T], int]) -> Iterator[tuple[T, ...]]:
    """The items, in groups that one command can take."""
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
