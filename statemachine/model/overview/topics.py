"""Groups the built-in tables into topics, so that a viewer can wait for a change to what it shows.

No topic has a table that changes while the cluster is idle, as those of heartbeats and lease renewals do.
"""

from typing import Any, Literal

from statemachine.kernel import Table
from statemachine.model import events
from statemachine.model.alerts import records as alerts
from statemachine.model.cluster import nodes
from statemachine.model.disks import leases, records as disks
from statemachine.model.jobs import records as jobs, schedules, tasks
from statemachine.model.kv import locks, store as kv

Topic = Literal["jobs", "nodes", "disks", "keys", "locks", "events"]

TABLES: dict[Topic, tuple[Table[Any, Any], ...]] = {
    "jobs": (jobs.jobs, jobs.specs, jobs.iterations, tasks.tasks, schedules.schedule_states, alerts.alerts),
    "nodes": (nodes.nodes,),
    "disks": (disks.disks, disks.volumes, disks.waiters, leases.leases),
    "keys": tuple(kv.TABLES),
    "locks": (locks.contenders, locks.claims),
    "events": (events.counts,),
}
