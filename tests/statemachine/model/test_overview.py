"""The dashboard's queries stay small, and count every slot once."""

from collections import Counter

import pytest

from statemachine.model.jobs.tasks import TaskState
from statemachine.model.overview import details, slots
from tests.statemachine.model.world import World, spec


@pytest.fixture
def world():
    return World()


def ask(world, query, *arguments):
    return query(world.view, *arguments)


def totals(grid):
    return sum((Counter(cell.counts) for cell in grid.cells), Counter())


def test_a_grid_of_100_000_slots_has_few_cells_and_lists_failures_first(world):
    world.submit(slots=100_000, concurrency=3, retries=0)
    world.settle()
    first, second, _ = sorted(world.running(), key=lambda task: task.slot)
    world.report(first, TaskState.SUCCEEDED)
    world.report(second, TaskState.FAILED)
    world.settle()

    grid = ask(world, slots.grid, "job", 0, None, None)

    assert len(grid.cells) <= slots.MAX_CELLS
    assert totals(grid) == {"succeeded": 1, "failed": 1, "starting": 3, "pending": 99_995}
    assert [task.slot for task in grid.listed] == [1, 2, 3, 4, 0]


def test_a_range_of_slots_names_its_tasks_and_is_listed_by_state(world):
    world.submit(slots=10, concurrency=3, retries=0)
    world.settle()
    tasks = sorted(world.running(), key=lambda task: task.slot)
    world.report(tasks[1], TaskState.FAILED)

    grid = ask(world, slots.grid, "job", 1, 3, "failed")

    assert [cell.task for cell in grid.cells] == [tasks[1].id, tasks[2].id]
    assert [task.id for task in grid.listed] == [tasks[1].id]


def test_a_slot_that_is_retried_counts_once(world):
    world.submit(slots=1, retries=2)
    world.settle()
    (failed,) = world.running()
    world.report(failed, TaskState.FAILED)
    world.settle()

    assert totals(ask(world, slots.grid, "job", 0, None, None)) == {"retrying": 1}
    assert [task.attempt for task in ask(world, details.task_context, failed.id).attempts] == [2, 1]


def test_a_pipeline_has_the_connected_jobs_and_is_cut_at_its_limit(world):
    wide = [spec(f"wide{number}", after=("root",)) for number in range(details.MAX_STAGES)]
    world.apply_jobs(spec("one"), spec("two", after=("one",)), spec("three", after=("one",)), spec("root"), *wide)

    small, large = ask(world, details.pipeline, "two"), ask(world, details.pipeline, "root")

    assert (sorted(small.edges), small.is_partial) == ([("one", "three"), ("one", "two")], False)
    assert (len(large.stages), large.is_partial) == (details.MAX_STAGES, True)


def test_events_come_newest_first_and_are_paged(world):
    for name in "xyz":
        world.join(name)
    every = ask(world, details.latest_events, details.MAX_EVENTS)

    assert [event.number for event in every] == list(range(len(every), 0, -1))
    assert ask(world, details.latest_events, 2) == every[:2]
    assert ask(world, details.latest_events, 2, every[1].number) == every[2:4]
    assert {event.subject for event in ask(world, details.latest_events, 9, None, "node", "y")} == {"y"}
