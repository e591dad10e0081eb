"""What `job why`, `status` and the metrics show of alerts and of the outcomes of runs."""

from collections.abc import Iterator
from itertools import islice

from statemachine.kernel import View
from statemachine.model.alerts import records
from statemachine.model.jobs import records as jobs
from statemachine.model.reasons import Reason

_EXAMPLES = 5


def reasons(view: View, name: str) -> Iterator[Reason]:
    """Yield the named job's alerts whose delivery has failed so far, and the last that was given up."""
    for _, alert in islice(view.find(records.troubled, name), _EXAMPLES):
        is_kept = view.get(jobs.jobs, alert.attempt_name) is not None
        logs = f". See `raftctl job logs --stderr {alert.attempt_name}`" * is_kept
        what = f"its alert {alert.id} ({alert.incident.event}) has not reached its {alert.target}"
        yield Reason("alert_undelivered", f"{what} by attempt {alert.attempts}, because {alert.error}{logs}")
    if why := records.outcome_of(view, name).lost:
        yield Reason("alert_given_up", f"an alert was given up: {why}")


def has_undelivered(view: View, name: str) -> bool:
    return any(reasons(view, name))


def count_pending(view: View) -> int:
    return sum(count.number for count in view.values(records.pending))


def jobs_with_undelivered(view: View) -> list[str]:
    """Return the names of the first jobs that have an alert whose delivery has failed so far."""
    return list(dict.fromkeys(alert.job for _, alert in islice(view.find(records.troubled), 1000)))
