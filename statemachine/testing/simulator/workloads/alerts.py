"""A workload of jobs with `notify`, and the checker that each of their ended runs is notified at least once."""

from collections import Counter
from collections.abc import Awaitable

from statemachine.kernel.transaction import TableChange
from statemachine.model.alerts import records
from statemachine.model.alerts.records import Alert
from statemachine.model.alerts.rules import Rule
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.records import JobState
from statemachine.model.jobs.spec import JobSpec
from statemachine.model.jobs.tasks import TaskState
from statemachine.replica.member import Member
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.workloads.operator import OperatorWorkload

REMOVED_JOB = "told-alone"
"""The only job that a simulated user removes, which gives up its results."""
_HEAD, _LAST = "told-head", "told-last"
_NOTIFY = (Rule(("failed", "succeeded"), url="https://hooks.test/"),)
_SPECS = (
    JobSpec(REMOVED_JOB, ("work",), slots=2, lost_after=0.0, notify=_NOTIFY),
    JobSpec(_HEAD, ("work",), lost_after=0.0, notify=_NOTIFY),
    JobSpec(_LAST, ("work",), lost_after=0.0, after=(_HEAD,)),
)


class AlertWorkload(OperatorWorkload):
    """Reruns a job and a pipeline of two stages, and removes and replaces the job.

    A simulated task fails at random, and so does one that delivers an alert. The checker counts the runs that ended,
    and takes an alert as received only when a node has reported that a task which delivers it has succeeded.
    """

    def __init__(self, cluster: SimulatedCluster) -> None:
        super().__init__(cluster, longest_pause=5.0)
        self._endings: dict[tuple[str, int], tuple[str, bool]] = {}
        """For the job's ID and the iteration that ended a run: the job with `notify`, and whether the run failed."""
        self._alerts: dict[str, Alert] = {}
        self._received: set[str] = set()
        cluster.observers.append(self._observe)

    def start(self) -> None:
        self._start_acting(lambda: self._caller.call(job_commands.apply, _SPECS))

    def _act(self) -> Awaitable[object]:
        match self._random.choice(["job", "job", "pipeline", "pipeline", "remove", "apply"]):
            case "job":
                return self._caller.call(job_commands.submit, _SPECS[0])
            case "pipeline":
                return self._caller.call(job_commands.rerun_pipeline, _HEAD, None)
            case "remove":
                return self._caller.call(job_commands.remove, REMOVED_JOB)
        return self._caller.call(job_commands.apply, _SPECS)

    def has_notified_every_run(self) -> bool:
        """Return whether every run has ended, and the received alerts stand for exactly those runs."""
        view = self._cluster.leader_view()
        if view is None or any((job := view.get(jobs.jobs, each.name)) and not job.is_over for each in _SPECS):
            return False
        notified = Counter[tuple[str, bool]]()
        for alert in (self._alerts[alert_id] for alert_id in self._received):
            notified[alert.job, alert.incident.event == "failed"] += 1 + alert.merged
        self._cluster.counts["run notified"] = notified.total()
        return notified == Counter(self._endings.values())

    def _observe(self, node: SimulatedNode, member: Member) -> None:
        def on_change(change: TableChange | None) -> None:
            if node.member is not member or change is None or (new := change.new) is None:
                return
            if change.table is records.alerts:
                if new.attempts:
                    self._alerts[new.id] = new
            elif change.table is tasks.tasks:
                if new.job.startswith("alert:") and new.state is TaskState.SUCCEEDED:
                    self._received.add(new.job.removeprefix("alert:").partition("-")[0])
            elif new.name in (REMOVED_JOB, _HEAD, _LAST) and not new.passed_over_for:
                has_failed = new.state is JobState.FAILED
                if has_failed or (new.state is JobState.SUCCEEDED and new.name != _HEAD):
                    self._endings[new.id, new.iteration] = REMOVED_JOB if new.name == REMOVED_JOB else _HEAD, has_failed

        member.store.feed.subscribe(on_change, jobs.jobs, tasks.tasks, records.alerts)
