from statemachine.model.jobs import commands as job_commands, views as job_views
from statemachine.model.jobs.records import JobState, PartialRerun
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.resources import Resources
from tests.errors import raises_code


def run_to_the_end(world, failing=()):
    """Returns the slots that ran."""
    ran = []
    while running := world.running():
        for task in running:
            world.report(task, TaskState.FAILED if task.slot in failing else TaskState.SUCCEEDED)
            ran.append(task.slot)
        world.settle()
    return sorted(ran)


def test_a_rerun_runs_every_slot_again_in_a_new_iteration(world):
    world.start(slots=3)
    run_to_the_end(world, failing={1})

    world.rerun()

    assert run_to_the_end(world) == [0, 1, 2]
    assert [task.iteration for task in world.tasks()] == [2, 2, 2]


def test_a_job_that_is_running_cannot_be_rerun(world):
    world.start()

    with raises_code("job_not_ended", "raftctl job stop job"):
        world.rerun()


def test_rerunning_the_failed_slots_twice_keeps_each_result_where_it_was_made(world):
    world.start(slots=4)
    run_to_the_end(world, failing={1, 3})

    world.rerun(failed=True)
    assert run_to_the_end(world, failing={3}) == [1, 3]
    world.rerun(failed=True)
    assert run_to_the_end(world) == [3]

    assert [task.iteration for task in job_views.task_page(world.view, "job", None)] == [1, 2, 1, 3]
    assert (world.job().state, world.job().completed) == (JobState.SUCCEEDED, 4)


def test_rerunning_the_failed_slots_of_a_success_runs_nothing(world):
    world.start(slots=2)
    run_to_the_end(world)

    world.rerun(failed=True)

    assert (world.running(), world.job().state) == ([], JobState.SUCCEEDED)


def test_rerunning_the_missing_slots_redoes_only_what_was_on_a_lost_node(world):
    world.join("b")
    world.start(slots=4)
    assert [task.node for task in world.running()] == ["a", "b", "a", "b"]
    run_to_the_end(world, failing={0})
    world.silence("b")

    world.rerun(missing=True)
    assert run_to_the_end(world) == [1, 3]
    world.rerun(missing=True)
    assert run_to_the_end(world) == []

    assert (world.job().completed, world.job().failed) == (3, 1)


def test_a_job_that_was_stopped_midway_goes_on_from_there(world):
    world.start(slots=6, concurrency=2)
    world.end_running()
    world.stop()
    world.end_running(TaskState.STOPPED)

    world.rerun(failed=True)

    assert run_to_the_end(world) == [2, 3, 4, 5]


def test_a_partial_rerun_that_is_stopped_while_it_carries_results_over_loses_none(world):
    world.start(slots=600, concurrency=600, needs=Resources(1))
    run_to_the_end(world, failing={7, 599})

    assert world.call(job_commands.rerun, "job", PartialRerun(failed=True, missing=False)).partial_rerun
    world.stop()
    world.rerun(failed=True)

    assert run_to_the_end(world) == [7, 599]
    assert (world.job().state, world.job().completed) == (JobState.SUCCEEDED, 600)
