"""Whatever is done to a pipeline and its nodes, and in whatever order, its counts stay right and it comes to an end."""

import contextlib
from random import Random

import pytest

from statemachine import Conflict, NotFound
from statemachine.model.cluster import nodes, roles
from statemachine.model.inputs import commands, sources
from statemachine.model.jobs import commands as job_commands, records as jobs, tasks
from statemachine.model.jobs.records import PartialRerun
from statemachine.model.jobs.tasks import TaskState
from statemachine.testing.simulator.workloads.pipelines import check_counts
from tests.statemachine.model.inputs.test_inputs import read_by, same, stage
from tests.statemachine.model.world import World

INPUTS = {"x": (), "y": (same("x"),), "z": ("x", "y")}


def random_stage(random, name):
    options = {"retries": random.choice([0, 1]), "keep_runs": random.choice([0, 3]), "lost_after": 30.0}
    on_lost = "fail" if random.random() < 0.1 else "retry"
    return stage(name, *INPUTS[name], slots=3, command=(str(random.random()),), on_lost=on_lost, **options)


def step_task(world, random, task, trouble):
    """Do what the task's node would: give it back if an input is missing, and otherwise end it."""
    for entry in range(0 if task.stop else len(INPUTS[task.job])):
        if all(found := read_by(world, task, entry)) and random.random() < trouble:
            damaged = commands.Unusable(entry, random.choice(found).id, "it is damaged")
            world.call(commands.report_unusable, task.node, task.id, (damaged,))
        if not all(read_by(world, task, entry)):
            return world.call(commands.give_back, task.node, task.id, entry, "an input is missing")
    return world.report(task, TaskState.FAILED if random.random() < trouble else TaskState.SUCCEEDED, pid=1)


def disturb(world, random, number):
    name, partial = random.choice("xyz"), random.choice([None, PartialRerun(True, False), PartialRerun(False, True)])
    runner = random.choice([node for node in world.view.values(nodes.nodes) if node.role == nodes.RUNNER])
    match random.choice(["edit", "stop", "remove", "rerun", "pipeline", "pipeline", "lose", "silence", "elect"]):
        case "edit":
            world.call(job_commands.apply, (random_stage(random, name),))
        case "stop" | "remove" as command:
            world.call(getattr(job_commands, command), name)
        case "rerun":
            world.call(job_commands.rerun, name, partial)
        case "pipeline":
            world.call(job_commands.rerun_pipeline, name, partial)
        case "lose":
            world.call(roles.begin_removal, runner.id, True)
            world.join(f"r{number}", role=nodes.RUNNER)
        case "silence":
            world.silence(runner.id, random.choice([15, 60]))
        case "elect":
            world.elect()


def check(world):
    for job in world.view.values(jobs.jobs):
        assert check_counts(world.view, job) is None
        ordinals = [task.ordinal for _, task in world.view.find(tasks.by_ordinal, job.name, job.iteration)]
        assert job.removing or ordinals == list(range(job.ended))
    for pin in world.view.values(sources.pins):
        assert sources.source_of(jobs.iteration_of(world.view, world.job(pin.consumer)), pin.producer)


def play(seed):
    random, world = Random(seed), World()
    world.call(nodes.cordon, "a", True)
    for name in "bc":
        world.join(name, role=nodes.RUNNER)
    world.apply_jobs(*(random_stage(random, name) for name in INPUTS))
    for number in range(120):
        if (running := world.running()) and random.random() < 0.85:
            step_task(world, random, random.choice(running), trouble=0.1)
        else:
            with contextlib.suppress(Conflict, NotFound):
                disturb(world, random, number)
        if random.random() < 0.8:
            world.wait_out_back_offs()
        check(world)
    world.join("last", role=nodes.RUNNER)
    for _ in range(100):
        world.silence("nobody", 5)
        world.wait_out_back_offs()
        if running := world.running():
            step_task(world, random, running[0], trouble=0)
        elif not any(world.view.find(jobs.active)):
            return
    raise AssertionError({name: world.why(name) for name, _ in world.view.find(jobs.active)})


@pytest.mark.parametrize("seed", range(4))
def test_a_pipeline_keeps_its_counts_and_ends(seed):
    play(seed)
