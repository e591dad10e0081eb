import pytest
from msgspec.structs import replace

from statemachine.model.cluster import heartbeats, join, nodes
from statemachine.model.cluster.nodes import NodeState
from statemachine.model.jobs import commands as job_commands, reconciler
from statemachine.model.jobs.spec import JobSpec, ShippedFile
from statemachine.model.resources import Resources
from statemachine.model.scheduling.eligibility import Refusal, refusal
from statemachine.model.scheduling.ready_gate import place
from tests.statemachine.model.world import CORE, join_request


@pytest.mark.parametrize(
    ("node_fields", "job_fields", "verdict"),
    [
        ({}, {}, None),
        ({"state": NodeState.JOINING}, {}, Refusal.NOT_READY),
        ({"state": NodeState.STOPPED}, {}, Refusal.NOT_READY),
        ({"state": NodeState.DOWN}, {}, Refusal.NOT_READY),
        ({"leaving": True}, {}, Refusal.NOT_READY),
        ({"cordoned": True}, {}, Refusal.CORDONED),
        ({"address": None}, {}, Refusal.NO_ADDRESS),
        ({"own_labels": (("zone", "east"),)}, {"constraints": (("zone", "east"), ("node", "a"))}, None),
        ({"own_labels": (("zone", "east"),)}, {"constraints": (("zone", "east"), ("node", "b"))}, Refusal.NO_MATCH),
        ({"own_labels": (("zone", "west"),)}, {"constraints": (("zone", "east"),)}, Refusal.NO_MATCH),
        ({}, {"needs": Resources(2000, 2**30)}, None),
        ({}, {"needs": Resources(2001)}, Refusal.TOO_SMALL),
        ({}, {"needs": Resources(1, 2**30 + 1)}, Refusal.TOO_SMALL),
        ({"used": Resources(1901)}, {}, Refusal.NO_ROOM),
        ({"used": Resources(0, 1)}, {"needs": Resources(1, 2**30)}, Refusal.NO_ROOM),
    ],
)
def test_the_command_enforces_each_rule_whoever_planned_the_placement(world, node_fields, job_fields, verdict):
    world.submit(**job_fields)
    nodes.save(world.transaction(), replace(world.node("a"), **node_fields))

    assert refusal(world.node("a"), JobSpec("job", ("true",), **job_fields), None) is verdict
    assert world.place(world.tasks()[0], "a") == (verdict is None)


def test_a_node_that_has_enrolled_but_not_registered_gets_nothing(world):
    world.call(join.enrol, world.invite(), join_request("b"))
    world.submit()

    assert not world.place(world.tasks()[0], "b")


def test_a_deposed_leaders_plan_does_not_place_a_task_twice(world):
    world.join("b")
    world.submit()
    [task] = world.tasks()

    assert [world.place(task, node_id) for node_id in "aab"] == [True, False, False]
    assert (world.node("a").tasks, world.node("b").tasks) == (1, 0)


def test_a_plan_is_accepted_as_far_as_there_is_room_and_its_names_exist(world):
    world.submit(slots=3, concurrency=3, needs=CORE)
    ids = [task.id for task in world.tasks()]

    assert world.call(place, (("unknown", "a"), (ids[0], "unknown"), *((task_id, "a") for task_id in ids))) == 2
    assert world.node("a").free.millicores == 0


def test_a_stopped_jobs_task_is_not_placed_even_before_its_turn_to_be_stopped(world, monkeypatch):
    world.submit(slots=2)
    monkeypatch.setattr(reconciler, "TASKS_PER_STEP", 1)

    assert world.call(job_commands.stop, "job").queued == 1
    assert [world.place(task, "a") for task in world.tasks()] == [False, False]


@pytest.mark.parametrize("entry", [ShippedFile("b", link="a"), ShippedFile("b", is_folder=True)])
def test_a_job_that_ships_a_link_or_an_empty_folder_waits_for_a_node_that_can_read_it(world, entry):
    description = heartbeats.NodeDescription(world.node("a").address, "0.1.0", world.node("a").capacity)
    world.call(heartbeats.register, "a", "a", description, None)

    world.start("linked", files=(ShippedFile("a"), entry))
    world.start("plain", files=(ShippedFile("a"),))

    assert [task.job for task in world.running()] == ["plain"]
    assert world.reason("no_node_available", job="linked").nodes == {"outdated": 1}


def test_a_job_with_a_stop_scope_waits_for_a_node_that_can_read_it(world):
    def start_daemon(version):
        description = heartbeats.NodeDescription(world.node("a").address, version, world.node("a").capacity)
        world.call(heartbeats.register, "a", "a", description, None)
        world.settle()

    start_daemon("0.1.0")
    world.start("scoped", stop_scope="main")
    world.start("plain")

    assert [task.job for task in world.running()] == ["plain"]
    assert world.reason("no_node_available", job="scoped").nodes == {"outdated": 1}

    start_daemon("0.2.0")

    assert [task.job for task in world.running()] == ["plain", "scoped"]
