"""The apps that every replica runs."""

from collections.abc import Iterable

from statemachine.kernel import blobs, requests
from statemachine.kernel.app import App, CombinedApp, combine
from statemachine.kernel.errors import Invalid
from statemachine.model import (
    attendance,
    closings,
    cluster,
    config,
    dependencies,
    disk_listings,
    disk_space,
    disks,
    drains,
    enrolment,
    events,
    identity,
    job_changes,
    jobs,
    kv,
    lapses,
    large_changes,
    leases,
    listings,
    locks,
    losses,
    moves,
    nodes,
    placement,
    planner,
    previews,
    provisioning,
    publications,
    reconciler,
    registries,
    retention,
    ring,
    roles,
    schedules,
    secrets,
    sessions,
    stories,
    submissions,
    subnets,
    tasks,
    upgrades,
    users,
    waiters,
)

PREFIX = "raftctl."

APPS = (
    requests.app,
    blobs.app,
    cluster.app,
    sessions.app,
    events.app,
    nodes.app,
    upgrades.app,
    config.app,
    attendance.app,
    identity.app,
    disk_space.app,
    roles.app,
    ring.app,
    enrolment.app,
    closings.app,
    lapses.app,
    locks.app,
    kv.app,
    users.app,
    jobs.app,
    tasks.app,
    losses.app,
    waiters.app,
    disks.app,
    leases.app,
    moves.app,
    provisioning.app,
    disk_listings.app,
    job_changes.app,
    dependencies.app,
    reconciler.app,
    schedules.app,
    secrets.app,
    submissions.app,
    large_changes.app,
    subnets.app,
    registries.app,
    retention.app,
    publications.app,
    drains.app,
    placement.app,
    planner.app,
    listings.app,
    stories.app,
    previews.app,
)


AWAITED = locks.contenders, tasks.tasks, jobs.jobs
"""When a row of one of these is rewritten, someone is likely to be waiting for that, at any gateway."""
UNWATCHED = sessions.sessions, leases.deadlines
"""Renewals are of interest only to the leader."""


def combined_with(apps: Iterable[App]) -> CombinedApp:
    apps = tuple(apps)
    for app in apps:
        if not isinstance(app, App):
            raise Invalid(f"{app!r} is not an App")
        if f"{app.name}.".startswith(PREFIX):
            raise Invalid(f"an app cannot be called {app.name}: that name is kept for the built-in ones")
    return combine([*APPS, *apps])
