"""The record of the one large change to jobs that may be in progress, and the limits past which a change is large.

`large_changes.py` carries out such a change in many commands. Until it has finished, the commands that could invalidate
it are refused with an error that clients retry, and no job is started or failed because of its dependencies.
"""

from collections.abc import Iterable
from itertools import accumulate, islice
from typing import Literal

from statemachine.kernel import App, Record, Steps, Transaction, View
from statemachine.kernel.steps import RetryLater, T, TooMuchWork, finish, within
from statemachine.model.cluster import upgrades
from statemachine.model.jobs.records import PartialRerun, Trigger

app = App("raftctl.job_changes")

MAX_STEPS = 4000
"""The most steps that one command may spend on checking a change to jobs. A step reads a row or two."""
MAX_WRITES = 400
"""Roughly the most rows that one command may write to begin new iterations of jobs."""
_TOO_LARGE = "this is too much work for one command.\nUse a client of raftctl 0.2 or later, which sends it in steps."

Kind = Literal["apply", "force_apply", "submit", "rerun", "run_schedule", "remove_secret", "remove_disk"]


class LargeChange(Record):
    """A large change in progress, with enough detail for a new leader to continue it."""

    id: int
    kind: Kind
    name: str = ""
    """The name of the first job of the pipeline to run, or of the secret or the disk to remove."""
    trigger: Trigger = Trigger()
    partial_rerun: PartialRerun | None = None
    """Which slots of the pipeline's first job a rerun runs again, if not all."""
    is_accepted: bool = False
    """Whether the change has passed its checks, after which it is always carried out in full."""
    begun: tuple[tuple[str, int], ...] = ()
    """The jobs that an `apply` or a `submit` has begun so far, each with its new iteration."""
    last_run: str = ""
    """The name of the last job that a run of a pipeline has begun. Jobs are begun in order of their names."""
    was_restored: bool = False
    """Whether the cluster was restored during the change, so its other batch jobs may have run already."""


changes = app.table("changes", LargeChange)
"""The large change in progress, under the empty key. The table is empty if there is none."""


def current(view: View) -> LargeChange | None:
    return view.get(changes, "")


def save(tx: Transaction, change: LargeChange) -> None:
    tx.put(changes, "", change)


def start(tx: Transaction, kind: Kind, name: str = "") -> LargeChange:
    """Record a new large change and return it. Raise an error if another one is in progress."""
    require_none(tx)
    save(tx, change := LargeChange(tx.next_token(), kind, name))
    return change


def require_none(view: View) -> None:
    """Raise an error that clients retry, if a large change is in progress."""
    if current(view):
        raise RetryLater("the cluster is in the middle of a large change to its jobs")


def bounded(view: View, steps: Steps[T]) -> T:
    """Run a check inside a command and return its result, or raise `TooMuchWork` if it takes too many steps.

    Release 0.1 had no such limit, so none applies before the cluster's upgrade.
    """
    return within(MAX_STEPS, steps, _TOO_LARGE) if upgrades.is_done(view) else finish(steps)


def check_writes(view: View, each_job: Iterable[int]) -> None:
    """Raise `TooMuchWork` if beginning jobs with these numbers of writes is too much for one command.

    A single job is always allowed, because it cannot be split.
    """
    if upgrades.is_done(view) and any(total > MAX_WRITES for total in islice(accumulate(each_job), 1, None)):
        raise TooMuchWork(_TOO_LARGE)
