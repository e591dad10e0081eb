"""A slot whose node has died under it three times fails. Other losses are not its fault."""

import pytest

from statemachine.model.cluster import drains, heartbeats, nodes, roles
from statemachine.model.jobs import losses
from statemachine.model.jobs.tasks import TaskState
from tests.statemachine.model.service_world import service
from tests.statemachine.model.world import World, spec


def dies(world, task):
    world.silence(task.node)


def is_drained(world, task):
    world.call(drains.begin, task.node, 0, False)
    world.call(drains.evict_batch_tasks, task.node)
    world.report(task, TaskState.STOPPED)


def is_removed(world, task):
    world.call(roles.begin_removal, task.node)


def is_shut_down(world, task):
    world.call(heartbeats.stop, task.node)
    world.silence(task.node)


def with_runners(*specs, upgraded=True):
    world = World(upgraded=upgraded)
    world.call(nodes.cordon, "a", True)
    for number in range(8):
        world.join(f"r{number}", role=nodes.RUNNER)
    world.apply_jobs(*specs)
    return world


def lose(world, *ways):
    for way in ways:
        (task,) = world.running()
        way(world, task)
        world.settle()
        world.wait_out_back_offs()


def test_a_slot_fails_when_its_node_has_died_under_it_three_times():
    world = with_runners(spec(retries=5))
    lose(world, dies, is_drained, dies, lambda world, task: world.report(task, TaskState.FAILED))
    assert len(world.running()) == 1

    lose(world, dies)

    assert (world.job().state, world.job().failed, world.running()) == ("failed", 1, [])
    assert world.reason("slot_failed", "3 times")
    world.rerun()
    lose(world, dies)
    assert len(world.running()) == 1
    world.end_running()
    world.remove()
    assert list(world.view.items(losses.deaths)) == []


@pytest.mark.parametrize("way", [is_drained, is_removed, is_shut_down])
def test_a_loss_that_an_operator_caused_does_not_count(way):
    world = with_runners(spec())

    lose(world, dies, dies, way, way)

    assert len(world.running()) == 1


def test_a_node_that_once_died_can_later_be_shut_down_in_order():
    world = with_runners(spec(constraints=(("node", "r0"),)))

    for way in dies, dies, is_shut_down:
        lose(world, way)
        world.register("r0")
        world.settle()

    assert len(world.running()) == 1


@pytest.mark.parametrize(("job", "upgraded"), [(service(replicas=1), True), (spec(), False)], ids=["service", "0.1"])
def test_what_is_replaced_however_often_its_node_dies(job, upgraded):
    world = with_runners(job, upgraded=upgraded)

    lose(world, *[dies] * 4)

    assert len(world.running()) == 1


def test_nothing_is_kept_of_a_dead_node_that_has_been_removed():
    world = with_runners()
    world.silence("r0")
    assert losses.died_under(world.view, "r0", 0)

    world.call(roles.begin_removal, "r0")
    world.call(roles.finish_removal, "r0")

    assert list(world.view.items(losses.died)) == []
