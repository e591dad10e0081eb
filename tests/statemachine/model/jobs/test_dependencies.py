import pytest

from statemachine.model.jobs.tasks import TaskState
from tests.errors import raises_code
from tests.statemachine.model.world import spec

CHAIN = spec("x"), spec("y", after=("x",)), spec("z", after=("y",))


def test_each_stage_starts_when_all_before_it_have_succeeded(world):
    world.apply_jobs(spec("z", after=("x", "y")), spec("x"), spec("y"))

    world.end("x")
    assert [task.job for task in world.running()] == ["y"]
    assert world.why("z") == ["awaiting_dependencies"]
    assert world.reason("awaiting_dependencies", "y is running", job="z")

    world.end("y")
    assert [task.job for task in world.running()] == ["z"]


@pytest.mark.parametrize("earlier", ["x", "z"])
def test_a_cycle_is_refused_also_through_jobs_that_are_there_already(world, earlier):
    world.apply_jobs(*CHAIN)

    with raises_code("dependency_cycle", "job x"):
        world.apply_jobs(spec("x", after=(earlier,)))


def test_failure_is_passed_down_and_a_rerun_undoes_that(world):
    world.apply_jobs(*CHAIN)

    world.end_running(TaskState.FAILED)
    assert world.states() == {"x": "failed", "y": "failed", "z": "failed"}
    assert world.why("z") == ["dependency_failed"]
    assert world.reason("dependency_failed", "after y", job="z")

    world.rerun("x")
    assert world.states() == {"x": "running", "y": "pending", "z": "pending"}
    assert [task.job for _ in range(3) for task in world.end_running()] == ["x", "y", "z"]


def test_a_job_that_was_stopped_fails_those_behind_it_and_stays_stopped(world):
    world.apply_jobs(*CHAIN)

    world.stop("y")
    world.end_running()

    assert world.states() == {"x": "succeeded", "y": "stopped", "z": "failed"}


def test_a_job_that_another_waits_for_cannot_be_removed(world):
    world.apply_jobs(spec("x"), spec("y"), spec("z", after=("x", "y")))
    world.end("x")

    with raises_code("job_awaited", "job z", "for x"):
        world.remove("x")


def test_removing_a_job_that_failed_starts_none_of_those_behind_it(world):
    world.apply_jobs(spec("x"), spec("y"), spec("z", after=("x", "y")))
    world.end("x", TaskState.FAILED)

    world.remove("x")
    world.end("y")

    assert world.states() == {"y": "succeeded", "z": "failed"}
