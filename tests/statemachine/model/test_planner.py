from collections import Counter

from statemachine.model.placement import place
from statemachine.model.resources import Resources
from statemachine.model.scheduler import MAX_PLACEMENTS, Scheduler
from tests.statemachine.model.world import CORE


def test_tasks_spread_in_proportion_to_the_nodes_cores(world):
    world.join("b", cores=2)
    world.join("c", cores=4)

    world.start(slots=100)

    assert Counter(task.node for task in world.running()) == {"a": 2, "b": 2, "c": 4}


def test_idle_nodes_take_turns_at_a_job_that_runs_one_task_at_a_time(world):
    world.join("b")
    world.join("c")
    world.submit(slots=6, concurrency=1)
    scheduler = Scheduler()

    for _ in range(6):
        world.call(place, world.plan(scheduler))
        world.report(world.running()[0], "succeeded")

    assert "".join(task.node for task in world.tasks()) == "abcabc"


def test_jobs_take_turns_at_the_room(world):
    world.submit("first", slots=10, concurrency=10, needs=CORE)
    world.start("second", slots=10, concurrency=10, needs=CORE)

    assert [task.job for task in world.running()] == ["first", "second"]


def test_freed_room_goes_to_the_job_that_has_least(world):
    world.start("large", slots=10, concurrency=10, needs=CORE)
    world.start("small", needs=CORE)

    world.report(world.running()[0], "succeeded")
    world.settle()

    assert [task.job for task in world.running()] == ["large", "small"]


def test_a_job_that_fits_nowhere_holds_up_no_other_and_starts_when_a_node_comes(world):
    world.submit("huge", needs=Resources(8000))
    world.start("plain")
    assert [task.job for task in world.running()] == ["plain"]

    world.join("b", cores=8)
    world.settle()
    assert [(task.job, task.node) for task in world.running()] == [("huge", "b"), ("plain", "a")]


def test_a_node_with_no_cores_is_passed_over(world):
    world.join("b", cores=0)

    world.start(slots=2)

    assert [task.node for task in world.running()] == ["a", "a"]


def test_a_plan_is_bounded_and_passes_the_gate_whole(world):
    for name in "xyz":
        world.submit(name, slots=100, concurrency=100, needs=Resources(1))

    assert world.call(place, world.plan()) == MAX_PLACEMENTS
