from msgspec.structs import replace

from statemachine.kernel.transaction import SECOND
from statemachine.model.jobs import commands as job_commands, reconciler, records as jobs
from statemachine.model.jobs.records import JobState
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.resources import Resources
from tests.statemachine.model.world import spec


def plant(world, **counts):
    jobs.save(world.transaction(), replace(world.job(), **counts))
    world.elect()


def test_the_back_off_doubles_up_to_a_minute(world):
    world.start(retries=9)
    pauses = []

    for _ in range(9):
        failed_at = world.view.clock
        world.end_running(TaskState.FAILED)
        pauses.append((world.view.clock - failed_at) / SECOND)

    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_retry_is_not_placed_before_its_back_off_is_over(world):
    world.start(slots=2, retries=1, concurrency=2, needs=Resources(2000))
    world.report(world.running()[0], TaskState.FAILED)
    retry = world.tasks()[1]

    world.pass_time(0.499)
    world.call(reconciler.end_back_offs, (retry.id,))
    assert not world.place(retry, "a")

    world.pass_time(0.001)
    world.call(reconciler.end_back_offs, (retry.id,))
    assert world.place(retry, "a")


def test_a_slot_that_backs_off_leaves_its_turn_to_the_next(world):
    world.start(slots=2, concurrency=1, retries=1)

    world.end("job", TaskState.FAILED)

    assert [task.slot for task in world.running()] == [1]


def test_a_first_loss_costs_neither_time_nor_a_retry(world):
    world.start(retries=0)

    world.end("job", TaskState.LOST)

    assert [(task.attempt, task.failures) for task in world.running()] == [(2, 0)]


def test_a_spent_slot_stays_failed_while_the_others_finish(world):
    world.start(slots=4, concurrency=1, retries=1)

    while running := world.running():
        world.end_running(TaskState.SUCCEEDED if running[0].slot else TaskState.FAILED)

    assert [task.slot for task in world.tasks()] == [0, 0, 1, 2, 3]
    assert (world.job().state, world.job().completed, world.job().failed) == (JobState.FAILED, 3, 1)


def test_counts_saturate_at_zero(world):
    world.start()
    plant(world, running=0)

    world.end_running()

    assert (world.job().running, world.job().is_over) == (0, True)


def test_a_job_that_has_overshot_warns_once_and_is_given_no_task(world):
    world.start(slots=5, concurrency=2)
    plant(world, completed=4)

    world.settle()
    world.end_running()

    assert world.events("warning") == [
        "job has overshot, and is given no more tasks: 4 slots have ended and 2 are live, of 5"
    ]
    assert (len(world.tasks()), world.job().is_over) == (2, True)


def test_nothing_is_retried_once_the_total_is_met(world):
    world.start(slots=3, retries=3)
    plant(world, completed=2)

    world.report(world.running()[0], TaskState.FAILED)

    assert [task.attempt for task in world.tasks()] == [1, 1]


def test_a_job_that_has_overshot_still_has_its_older_iterations_removed(world):
    world.start(slots=2)
    world.end_running()
    world.call(job_commands.apply, (spec(slots=3, keep_runs=0),))
    plant(world, completed=4)

    world.settle()

    assert world.tasks() == []
    assert [key for key, _ in world.view.items(jobs.specs)] == [("job", 2)]
