from collections import Counter

import pytest
from msgspec.structs import replace

from statemachine.kernel.views import View
from statemachine.model.cluster import nodes
from statemachine.model.resources import Resources
from statemachine.model.scheduling import scheduler
from statemachine.model.scheduling.ready_gate import place
from statemachine.model.scheduling.scheduler import MAX_PLACEMENTS, Scheduler
from tests.statemachine.model.world import CORE, World, spec


@pytest.fixture
def reads(monkeypatch):
    """Gains an entry for each row that is read, and for each node that the scheduler considers."""
    calls = []

    def counted(function):
        return lambda *args: calls.append(None) or function(*args)

    monkeypatch.setattr(View, "get", counted(View.get))
    monkeypatch.setattr(scheduler, "refusal", counted(scheduler.refusal))
    return calls


def test_tasks_spread_in_proportion_to_the_nodes_cores(world):
    world.join("b", cores=2)
    world.join("c", cores=4)

    world.start(slots=100)

    assert Counter(task.node for task in world.running()) == {"a": 2, "b": 2, "c": 4}


def test_idle_nodes_take_turns_at_a_job_that_runs_one_task_at_a_time(world):
    world.join("b")
    world.join("c")
    world.submit(slots=6, concurrency=1)
    remembering = Scheduler()

    for _ in range(6):
        world.call(place, world.plan(remembering))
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


def test_a_large_task_is_not_starved_by_a_job_of_small_ones(world):
    world.start("small", slots=100, concurrency=100, needs=Resources(500))
    world.start("large", needs=Resources(2000))

    for _ in range(4):
        world.report(world.running()[0], "succeeded")
        world.settle()

    assert [task.job for task in world.running()] == ["large"]


def test_no_node_is_held_empty_for_a_task_that_would_not_fit_even_then(world):
    world.start("long", needs=Resources(500))
    world.start("small", slots=100, concurrency=100, needs=Resources(500))
    world.start("large", needs=Resources(2000))

    world.end("small")

    assert Counter(task.job for task in world.running()) == {"long": 1, "small": 3}


def test_a_hundred_thousand_slots_cost_what_a_thousand_do_and_a_small_job_gets_its_turn(reads):
    def cost(slots):
        world = World()
        world.start("large", slots=slots, concurrency=slots, needs=CORE)
        world.start("small", needs=CORE)
        world.settle()
        reads.clear()
        world.report(world.running()[0], "succeeded")
        world.settle()
        assert [task.job for task in world.running()] == ["large", "small"]
        return len(reads), len(world.tasks()), world.state.size

    (few_reads, few_tasks, few_bytes), (many_reads, many_tasks, many_bytes) = cost(1000), cost(100_000)

    assert (many_reads, many_tasks) == (few_reads, few_tasks)
    assert many_bytes - few_bytes < 100


@pytest.mark.parametrize("crowd", ["nodes", "waiting jobs"])
def test_the_work_for_an_ended_task_is_the_same_among_ten_and_a_thousand(reads, crowd):
    def cost(size):
        world = World()
        if crowd == "nodes":
            for number in range(size):
                nodes.save(world.transaction(), replace(world.node("a"), id=f"n{number}", name=f"n{number}"))
            world.submit(slots=3, concurrency=1)
        else:
            world.apply_jobs(*(spec(f"j{number}", needs=CORE) for number in range(size)))
        world.settle()
        ended, *others = world.running()
        reads.clear()
        world.report(ended, "succeeded")
        world.settle()
        work = len(reads)
        assert len(world.running()) == 1 + len(others)
        return work

    assert cost(1000) == cost(10)
