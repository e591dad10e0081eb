"""Binds a consumer's iteration to one iteration of each of its producers, and pins those against removal.

The binding is made when the consumer starts and never changes, so all of its tasks read the same run, whatever happens
to the producers meanwhile. A pin lasts until the consumer begins another iteration or is removed.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from statemachine.kernel import App, Record, Steps, Transaction, View
from statemachine.kernel.errors import Conflict
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.records import Iteration, JobRecord, JobState, Source

app = App("raftctl.input_sources")


class Pin(Record):
    """Says that the current iteration of `consumer` takes its inputs from this iteration of `producer`."""

    producer: str
    iteration: int
    consumer: str


pins = app.table("pins", Pin, key=tuple[str, str])
"""The pins, keyed by producer and consumer."""
_by_iteration = pins.index("iteration", lambda pin: (pin.producer, pin.iteration))


def bind(tx: Transaction, job: JobRecord) -> None:
    """Bind a job that is about to start to its producers' current iterations.

    A partial rerun that has kept results stays with the runs that those were made from.
    """
    names = dict.fromkeys(each.job for each in jobs.current_spec(tx, job).inputs)
    if not names:
        return
    iteration = jobs.iteration_of(tx, job)
    inherited = {source.job: source for source in iteration.sources}
    bound = []
    for name in names:
        source, earlier = _current_source(tx, name), inherited.get(name)
        if earlier and not (source and source.is_same_run(earlier)):
            source = earlier
        if source:
            bound.append(source)
    release(tx, iteration)
    _pin(tx, replace(iteration, sources=tuple(bound), bound_at=tx.next_token()))


def continue_run(tx: Transaction, job: JobRecord, earlier: Iteration, *, has_results: bool) -> None:
    """Record that the job's new iteration is a partial rerun of `earlier`, whose sources its kept results came from."""
    inherited = earlier.sources if has_results else ()
    _pin(tx, replace(jobs.iteration_of(tx, job), continues=earlier.origin, sources=inherited))


def release(tx: Transaction, iteration: Iteration) -> None:
    """Delete the pins of a consumer's current iteration."""
    for source in iteration.sources:
        tx.delete(pins, (source.job, iteration.job))


def source_of(iteration: Iteration, producer: str) -> Source | None:
    """Return what an iteration is bound to of one producer, or None if that had been removed when it started."""
    return next((source for source in iteration.sources if source.job == producer), None)


def is_pinned(view: View, iteration: Iteration) -> bool:
    return any(view.find(_by_iteration, iteration.job, iteration.number))


def consumers(view: View, producer: str) -> Iterator[tuple[JobRecord, int]]:
    """Yield each job that is bound to the named one, with the number of the iteration that it is bound to."""
    return ((jobs.resolve(view, pin.consumer), pin.iteration) for _, pin in view.find(_by_iteration, producer))


def followers(view: View, producer: str) -> Iterator[JobRecord]:
    """Yield the jobs that are bound to the named one's current run, and that must run again if it changes."""
    current = as_source(view, jobs.resolve(view, producer))
    for job, _ in consumers(view, producer):
        source = source_of(jobs.iteration_of(view, job), producer)
        has_left = job.state in (JobState.FAILED, JobState.STOPPED) or (job.is_one_off and job.is_over)
        is_apart = job.is_scheduled or job.is_waiting or has_left
        if source and source.is_same_run(current) and not is_apart:
            yield job


def as_source(view: View, job: JobRecord) -> Source:
    """Return a job's current iteration as a consumer would be bound to it."""
    return Source(job.name, job.id, job.iteration, jobs.iteration_of(view, job).origin, job.slots)


def running_consumer(view: View, producer: str) -> JobRecord | None:
    """Return a job that is bound to the named one and has not ended, if there is one."""
    return next((job for job, _ in consumers(view, producer) if not job.is_over), None)


def require_unused(view: View, producer: str, iteration: int | None = None) -> None:
    """Raise `Conflict` if a job that has not ended takes its inputs from this job, or from this iteration of it."""
    for job, number in consumers(view, producer):
        if not job.is_over and iteration in (None, number):
            raise Conflict(
                f"job {job.name} takes its inputs from {producer}, and has not ended.\nStop that one first.",
                code="job_awaited",
            )


class _Path(NamedTuple):
    """How a consumer's inputs derive from one source."""

    source: Source
    way: str = "directly"
    one_off: str | None = None
    """A one-off job on the way, which a rerun of the source's pipeline does not reach."""
    first_unchanged: str | None = None
    """The job on the way that is nearest to the source, of those that have not been rerun since."""


def find_mixed_runs(view: View, consumer: Iteration) -> Steps[str | None]:
    """Return an explanation if the consumer's inputs derive from two different runs of one job, and otherwise None.

    A job with its own schedule begins another pipeline, so what it was made from is not examined.
    """
    seen: dict[str, _Path] = {}
    pending = deque(map(_Path, consumer.sources))
    while pending:
        source = (path := pending.popleft()).source
        if source.job not in seen:
            seen[source.job] = path
            job, made = view.get(jobs.jobs, source.job), view.get(jobs.iterations, (source.job, source.iteration))
            if job and made and job.id == source.id and not job.is_scheduled:
                one_off = job.name if job.is_one_off else path.one_off
                unchanged = job.name if as_source(view, job).is_same_run(source) else path.first_unchanged
                pending.extend(_Path(each, f"through {job.name}", one_off, unchanged) for each in made.sources)
        elif not (first := seen[source.job]).source.is_same_run(source):
            return _explain_mix(first, path)
        yield
    return None


def _explain_mix(first: _Path, second: _Path) -> str:
    name, older = first.source.job, min(first, second, key=lambda path: path.source.iteration)
    advice = f"Run `raftctl job rerun --downstream {(older.one_off and older.first_unchanged) or name}`"
    if older.one_off:
        advice += f". Job {older.one_off} does not run again with {name}, unless you apply it from a job file"
    return (
        f"its inputs would mix two runs of job {name}: iteration {first.source.iteration} {first.way}, and "
        f"iteration {second.source.iteration} {second.way}. {advice}"
    )


def _current_source(view: View, name: str) -> Source | None:
    job = view.get(jobs.jobs, name)
    return None if job is None or job.removing else as_source(view, job)


def _pin(tx: Transaction, iteration: Iteration) -> None:
    tx.put(jobs.iterations, (iteration.job, iteration.number), iteration)
    for source in iteration.sources:
        tx.put(pins, (source.job, iteration.job), Pin(source.job, source.iteration, iteration.job))
