"""The one large change to jobs that may be under way, and the limits past which a change counts as large.

`large_changes.py` carries such a change out, in many commands. Until it is done, the commands that could make it
invalid are refused as `RetryLater`, and no job is started or failed because of the jobs that it comes after.
"""

from collections.abc import Iterable
from itertools import accumulate, islice
from typing import Literal

from statemachine.kernel.app import App
from statemachine.kernel.records import Record
from statemachine.kernel.steps import RetryLater, Steps, T, TooMuchWork, finish, within
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.cluster import upgrades

app = App("raftctl.job_changes")

MAX_STEPS = 4000
"""The most steps of a check that one command makes. A step reads a row or two."""
MAX_WRITES = 400
"""About the most rows that one command writes for the jobs that it begins."""
_TOO_LARGE = "this is too much work for one command.\nUse a client of raftctl 0.2 or later, which sends it in steps."

Kind = Literal["apply", "submit", "run_schedule", "remove_secret", "remove_disk"]


class LargeChange(Record):
    id: int
    kind: Kind
    name: str = ""
    """The scheduled job, the secret or the disk."""
    is_accepted: bool = False
    """It has passed its checks, and will be carried out whole."""
    begun: tuple[tuple[str, int], ...] = ()
    """The jobs that an `apply` or a `submit` has begun so far, each with its new iteration."""
    last_run: str = ""
    """The last job, in order of names, that a scheduled run has dealt with."""
    was_restored: bool = False
    """The cluster was restored in the middle of it, so its remaining batch jobs may have run already."""


changes = app.table("changes", LargeChange)
"""It has at most one row."""


def current(view: View) -> LargeChange | None:
    return view.get(changes, "")


def save(tx: Transaction, change: LargeChange) -> None:
    tx.put(changes, "", change)


def start(tx: Transaction, kind: Kind, name: str = "") -> int:
    require_none(tx)
    save(tx, change := LargeChange(tx.next_token(), kind, name))
    return change.id


def require_none(view: View) -> None:
    if current(view):
        raise RetryLater("the cluster is in the middle of a large change to its jobs")


def bounded(view: View, steps: Steps[T]) -> T:
    """Run a check inside a command. Release 0.1 set no limit, so there is none before the upgrade."""
    return within(MAX_STEPS, steps, _TOO_LARGE) if upgrades.is_done(view) else finish(steps)


def check_writes(view: View, each_job: Iterable[int]) -> None:
    """Refuse to begin these jobs in one command if that would write too many rows. One job can't be split."""
    if upgrades.is_done(view) and any(total > MAX_WRITES for total in islice(accumulate(each_job), 1, None)):
        raise TooMuchWork(_TOO_LARGE)
