"""A slot that runs again may give different files, and no run then succeeds on a mix of the two versions."""

import pytest

from statemachine.model.inputs import commands, restarts
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.tasks import TaskState
from tests.statemachine.model.inputs.test_inputs import damage, live, lose, made, read_by, same, stage, world

__all__ = ["world"]


class Nodes:
    """Plays the nodes. The job `x` gives the files in `data`, and every other job a list of the data that it got."""

    def __init__(self, world):
        self.world, self.data, self.got = world, "old", {}

    def start(self, task):
        """Start a task, or give it back if an input is not offered. Return whether it started."""
        inputs = jobs.spec_of(self.world.view, task.job, task.iteration).inputs
        read = [result for entry in range(len(inputs)) for result in read_by(self.world, task, entry)]
        if not all(read):
            self.world.call(commands.give_back, task.node, task.id, 0, "an input is missing")
            return False
        self.got[task.id] = set().union(*(self.got[each.id] for each in read)) if read else {f"{task.slot}{self.data}"}
        self.world.report(task, TaskState.RUNNING, pid=1)
        return True

    def run(self, *placed):
        for task in placed:
            if task.stop:
                self.world.report(task, TaskState.STOPPED)
            elif task.id in self.got or self.start(task):
                self.world.report(task, TaskState.SUCCEEDED, pid=1, fingerprint=" ".join(sorted(self.got[task.id])))
        self.world.wait_out_back_offs()

    def finish(self):
        while running := self.world.running():
            self.run(*running)

    def recompute(self, consumer, data="new"):
        """Have a task of `consumer` find its first input damaged, and run that slot of `x` again."""
        self.data = data
        damage(self.world, live(self.world, consumer)[-1])
        self.run(*live(self.world, "x"))

    def data_in(self, *names):
        """Return the data that the current results of these jobs derive from. They must have succeeded."""
        assert [self.world.job(name).state for name in names] == ["succeeded"] * len(names)
        rows = (self.world.view.find(tasks.by_ordinal, name, self.world.job(name).iteration) for name in names)
        return set().union(*(self.got[task.id] for each in rows for _, task in each))


def begin(world, *stages, slots=1):
    world.apply_jobs(stage("x", slots=slots), *stages)
    (nodes := Nodes(world)).run(*live(world, "x"))
    return nodes


def half_way(world, **fields):
    """Return the nodes once one of the two slots of `y` has read `x` and ended."""
    nodes = begin(world, stage("y", "x", slots=2, **fields), stage("report", "y"))
    nodes.run(live(world, "y")[0])
    return nodes


def test_a_report_never_mixes_two_versions_of_a_recomputed_result(world):
    nodes = half_way(world)

    nodes.recompute("y")
    nodes.finish()

    assert nodes.data_in("x", "y", "report") == {"0new"}
    assert len({jobs.iteration_of(world.view, world.job(name)).trigger.run for name in ("x", "y", "report")}) == 1


def test_a_recomputation_that_gives_the_same_files_changes_nothing(world):
    nodes = half_way(world, on_lost="fail")

    nodes.recompute("y", "old")
    nodes.finish()

    assert (nodes.data_in("y", "report"), world.job("y").iteration) == ({"0old"}, 1)


def test_different_files_change_nothing_if_no_task_had_started_with_the_lost_ones(world):
    nodes = begin(world, stage("y", "x", slots=6, on_lost="fail"))

    nodes.recompute("y")
    nodes.finish()

    assert (nodes.data_in("y"), world.job("y").iteration) == ({"0new"}, 1)


def test_a_slot_that_was_lost_together_with_its_only_reader_restarts_nothing(world):
    nodes = begin(world, stage("y", same("x"), slots=2), stage("z", "x", "y"), slots=2)
    nodes.run(*live(world, "y"))
    nodes.data = "new"

    lose(world, made(world, "x")[0].node)
    nodes.finish()

    assert (nodes.data_in("x", "y", "z"), world.job("y").iteration) == ({"0new", "1old"}, 1)


@pytest.mark.parametrize("step", ["start", "run"])
def test_another_consumer_that_read_the_lost_files_is_restarted(world, step):
    nodes = begin(world, stage("left", "x"), stage("leaf", "left"), stage("right", "x"))
    getattr(nodes, step)(*live(world, "left"))
    nodes.run(*live(world, "leaf"))

    nodes.recompute("right")
    nodes.finish()

    assert (nodes.data_in("left", "leaf", "right"), world.job("right").iteration) == ({"0new"}, 1)


def test_stages_in_between_are_restarted_by_a_new_leader_too(world):
    nodes = begin(world, stage("v", "x"), stage("w", "v"), stage("z", "x", "w", on_lost="fail"))
    for name in "vw":
        nodes.run(*live(world, name))
    damage(world, *live(world, "z"))
    nodes.data = "new"

    world.elect()
    nodes.finish()

    assert nodes.data_in("v", "w", "z") == {"0new"}


def test_a_task_that_was_released_before_the_change_is_not_given_the_new_files(world):
    nodes = begin(world, stage("y", "x", slots=2), stage("other", "x"))
    nodes.run(live(world, "y")[0])
    damage(world, *live(world, "other"))
    world.stop("other")
    nodes.data = "new"

    nodes.run(*live(world, "x"))
    nodes.finish()

    assert nodes.data_in("y") == {"0new"}


def test_a_job_that_may_not_be_repeated_fails_with_the_command_that_finishes_the_run(world):
    nodes = half_way(world, on_lost="fail")

    nodes.recompute("y")

    assert world.states() == {"x": "succeeded", "y": "failed", "report": "failed"}
    names = "slot 0 of job x", "different files", "`raftctl job rerun --downstream x`", "on_lost: fail"
    world.reason("slot_failed", *names, job="y")
    world.rerun("y", failed=True)
    assert world.job("y").state == "failed"
    world.call(job_commands.rerun_pipeline, "x", None)
    world.settle()
    nodes.finish()
    assert nodes.data_in("y", "report") == {"0new"}


def test_a_job_is_not_restarted_for_ever(world):
    nodes = begin(world, stage("y", "x", slots=2))

    for number in range(restarts.MAX_TIMES + 1):
        nodes.run(live(world, "y")[0])
        nodes.recompute("y", f"new{number}")

    world.reason("slot_failed", f"restarted {restarts.MAX_TIMES} times", job="y")


def test_more_jobs_than_one_command_can_restart_fail_the_consumer(world):
    readers = [stage(f"r{number}", "x") for number in range(restarts.MAX_JOBS + 1)]
    nodes = begin(world, *readers)
    nodes.finish()
    world.apply_jobs(stage("z", "x"))

    nodes.recompute("z")

    world.reason("slot_failed", "too many jobs", job="z")


@pytest.mark.parametrize(("data", "iteration"), [("old", 1), ("new", 2)])
def test_a_partial_rerun_of_a_missing_result_is_compared_too(world, data, iteration):
    nodes = begin(world, stage("y", "x", constraints=(("node", "c"),)))
    nodes.finish()
    lose(world, "b")
    nodes.data = data
    world.rerun("x", missing=True)
    nodes.finish()

    world.apply_jobs(stage("z", "x", "y"))
    nodes.finish()

    assert (nodes.data_in("z"), world.job("y").iteration) == ({f"0{data}"}, iteration)
