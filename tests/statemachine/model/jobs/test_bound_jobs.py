"""Jobs that end with a client's session."""

import pytest

from statemachine.kernel import SECOND
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.jobs import bound_jobs
from statemachine.model.jobs.records import JobState
from statemachine.model.kv import closing, sessions
from tests.statemachine.model.world import World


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
