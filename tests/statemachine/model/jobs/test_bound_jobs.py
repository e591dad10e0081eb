"""Jobs that end with a client's session."""

import pytest

from statemachine.kernel import SECOND
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.jobs import bound_jobs, commands as job_commands, records as jobs
from statemachine.model.jobs.records import JobState
from statemachine.model.kv import closing, sessions
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.faults import Faults
from statemachine.testing.simulator.invariants import Invariants
from tests.statemachine.model.world import World, spec


@pytest.fixture
def world():
    world = World()
    world.register("a")
    world.call(sessions.begin, "s-1", 5 * SECOND)
    world.start()
    world.call(bound_jobs.bind, "s-1", "job", 1)
    return world


def test_a_job_is_stopped_only_once_its_session_has_ended(world):
    world.call(bound_jobs.stop_abandoned, "s-1")
    assert not world.job().state.is_final

    world.call(closing.close, "s-1")
    world.call(bound_jobs.stop_abandoned, "s-1")

    assert world.job().state is JobState.STOPPED
    assert list(world.view.items(sessions.bound_jobs)) == []


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_later_job_of_the_same_name_is_left_alone(world, is_removed):
    world.end_running()
    if is_removed:
        world.remove()
    world.start()

    world.call(closing.close, "s-1")
    world.call(bound_jobs.stop_abandoned, "s-1")

    assert not world.job().state.is_final


def test_a_session_must_be_live_and_takes_one_job(world):
    world.start("other")

    with pytest.raises(Conflict):
        world.call(bound_jobs.bind, "s-1", "other", 1)
    with pytest.raises(NotFound):
        world.call(bound_jobs.bind, "s-2", "other", 1)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
def test_a_bound_job_ends_with_its_session_and_not_before_whatever_fails(seed):
    with SimulatedCluster(seed, with_agents=True) as cluster:
        invariants = Invariants(cluster)
        caller = cluster.form(3).caller()
        ttls = {"first": 3, "second": 8, "third": 14, "kept": 86400}
        for name, ttl in ttls.items():
            cluster.complete(caller.call(sessions.begin, f"s-{name}", ttl * SECOND))
            cluster.complete(caller.call(job_commands.submit, spec(name, constraints=(("no", "node"),))))
            cluster.complete(caller.call(bound_jobs.bind, f"s-{name}", name, 1))
        faults = Faults(cluster, invariants)

        def have_stopped():
            if (view := cluster.leader_view()) is None:
                return False
            stopped = {name for name in ttls if view.get(jobs.jobs, name).state.is_final}
            assert not any(view.get(sessions.sessions, f"s-{name}") for name in stopped)
            return stopped == ttls.keys() - {"kept"}

        for _ in range(3):
            faults.inject_for(5)
            have_stopped()
        faults.end()

        cluster.await_(have_stopped, timeout=120)
