import pytest

from statemachine.model.cluster import drains, heartbeats, nodes
from statemachine.model.jobs import reconciler
from statemachine.model.resources import Resources
from tests.statemachine.model.service_world import ServiceWorld, service


@pytest.fixture
def world():
    return ServiceWorld()


@pytest.mark.parametrize("order", ["start-first", "stop-first"])
def test_a_drain_stops_a_services_task_only_once_its_replacement_is_healthy(world, order):
    world.deploy(service(replicas=6, update={"order": order}))
    others, healthy = [task for task in world.serving() if task.node != "b"], []

    world.drain("b")
    assert world.node("b").shown_state == "draining"
    world.converge(lambda: healthy.append(len(world.serving())))

    assert (min(healthy), world.node("b").tasks, world.node("b").shown_state) == (6, 0, "cordoned")
    assert all(task in world.serving() for task in others)


def test_a_replacement_never_shares_its_slot_and_iteration_with_the_old_task(world):
    world.deploy(service())

    world.drain("b")

    assert len({(task.iteration, task.slot) for task in world.running()}) == len(world.running()) == 4


def test_a_task_with_nowhere_to_go_runs_on_past_the_deadline_and_the_drain_says_why(world):
    world.deploy(service(needs=Resources(2000)))

    world.drain("b", timeout=10)
    assert not drains.progress(world.view, "b").is_stuck
    world.elapse(10)

    progress = drains.progress(world.view, "b")
    assert (progress.is_stuck, len(world.serving())) == (True, 3)
    assert (
        "web: waiting for a healthy replacement: no node can take a task: 2 nodes lack 2 cores" in progress.holdups[0]
    )


def test_a_drain_that_is_called_off_keeps_the_old_task_and_drops_the_new(world):
    world.deploy(service())
    before = world.running()
    world.drain("b")

    world.do(nodes.cordon, "b", False)
    world.converge()

    assert world.running() == before


def test_a_global_service_just_leaves_a_drained_node_and_comes_back(world):
    world.deploy(service(replicas=1, mode="global"))

    world.drain("b")
    world.converge()
    assert sorted(task.node for task in world.running()) == ["a", "c"]

    world.do(nodes.cordon, "b", False)
    world.converge()
    assert sorted(task.node for task in world.serving()) == ["a", "b", "c"]


@pytest.mark.parametrize(("on_lost", "state"), [("retry", "running"), ("fail", "failed")])
def test_a_batch_task_gets_until_the_deadline_and_then_counts_as_lost(world, on_lost, state):
    world.start(on_lost=on_lost)
    [task] = world.running()
    world.drain(task.node, timeout=10)

    world.elapse(9)
    assert world.stopping() == []
    assert drains.progress(world.view, task.node).holdups == ["job: a batch job, which has until the deadline to end"]
    world.elapse(1)
    world.end(world.stopping()[0])

    assert world.job().state == state
    assert task.node not in {each.node for each in world.running()}


@pytest.mark.parametrize(("was_cordoned", "state"), [(False, "ready"), (True, "cordoned")])
def test_a_node_that_was_drained_only_to_stop_is_as_it_was_when_it_starts(world, was_cordoned, state):
    world.call(nodes.cordon, "b", was_cordoned)
    world.drain("b", until_restart=True)
    world.call(heartbeats.stop, "b")

    world.register("b")

    assert world.node("b").shown_state == state


def test_a_drain_that_is_begun_again_shares_no_slot_and_iteration_with_the_replacement_that_it_dropped(world):
    world.deploy(service(update={"parallelism": 2}))
    world.drain("b")
    world.do(nodes.cordon, "b", False)

    world.drain("b")

    assert len({(task.iteration, task.slot) for task in world.running()}) == len(world.running()) == 5


def test_a_replacement_that_is_yet_to_be_placed_is_not_said_to_have_no_room(world):
    world.deploy(service())

    world.call(drains.begin, "b", 10**9, False)
    world.call(reconciler.reconcile, ("web",))

    assert "is waiting for a node" in drains.progress(world.view, "b").holdups[0]
