"""The apps that every replica runs."""

from statemachine.kernel import blobs, requests
from statemachine.model import (
    cluster,
    enrolment,
    jobs,
    kv,
    lapses,
    listings,
    nodes,
    placement,
    planner,
    reconciler,
    sessions,
    tasks,
)

APPS = (
    requests.app,
    blobs.app,
    cluster.app,
    sessions.app,
    nodes.app,
    enrolment.app,
    lapses.app,
    kv.app,
    jobs.app,
    tasks.app,
    reconciler.app,
    placement.app,
    planner.app,
    listings.app,
)
