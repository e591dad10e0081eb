import pytest

from statemachine import Invalid, NotFound, TooLarge
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import heartbeats, join, nodes, record as cluster, restore, roles
from statemachine.model.cluster.nodes import NodeState
from statemachine.model.jobs import reconciler
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.kv import expiry, sessions
from statemachine.model.resources import Resources
from tests.errors import raises_code
from tests.statemachine.model.world import NODE_TTL, join_request


def test_a_node_is_down_when_its_ttl_has_passed_and_no_sooner(world):
    world.wait(NODE_TTL - 0.001)
    assert world.node("a").state is NodeState.READY

    world.wait(0.001)
    assert world.node("a").state is NodeState.DOWN


def test_a_renewal_beats_an_expiry_that_was_proposed_before_it(world):
    world.pass_time(NODE_TTL)
    world.call(heartbeats.renew, ("a",))

    world.call(expiry.expire_sessions, ("a",))

    assert world.node("a").state is NodeState.READY


def test_a_lapsed_session_cannot_be_renewed_but_its_node_can_register_again(world):
    world.silence("a")

    assert world.call(heartbeats.renew, ("a",)) == ("a",)
    assert world.node("a").state is NodeState.DOWN
    world.register("a")
    assert world.node("a").state is NodeState.READY


@pytest.mark.parametrize("ttl", [SECOND - 1, 300 * SECOND + 1])
def test_a_ttl_is_from_one_second_to_five_minutes(world, ttl):
    with pytest.raises(Invalid, match="from 1 s to 5 minutes"):
        sessions.start(world.transaction(), "session", ttl)


def test_a_down_nodes_work_goes_elsewhere_and_uses_up_no_retry(world):
    world.start()
    world.join("b")

    world.silence("a")
    world.settle()

    lost, replacement = world.tasks()
    assert (lost.state, lost.reason) == (TaskState.LOST, "node a went down")
    assert (replacement.node, replacement.slot, replacement.attempt, replacement.failures) == ("b", 0, 2, 0)
    assert (world.node("a").used, world.node("a").tasks) == (Resources(), 0)


def test_a_node_that_is_back_before_its_eviction_keeps_its_tasks(world):
    world.start()
    running = world.running()
    world.silence("a")
    world.register("a")

    world.call(reconciler.mark_lost, "a")

    assert world.running() == running


def test_a_stopped_node_takes_no_new_task_and_keeps_its_own_for_five_minutes(world):
    world.start("old")
    world.call(heartbeats.stop, "a")
    world.wait(299)
    world.start("new")
    assert [task.job for task in world.running()] == ["old"]

    world.wait(1)
    world.settle()

    assert (world.node("a").state, world.running()) == (NodeState.DOWN, [])


def test_stopping_does_not_revive_a_down_node(world):
    world.silence("a")

    world.call(heartbeats.stop, "a")

    assert world.node("a").state is NodeState.DOWN


def test_only_ready_nodes_count_towards_the_clusters_cores(world):
    for node_id, cores in {"b": 4, "c": 8, "d": 16, "e": 32}.items():
        world.join(node_id, cores=cores)

    world.silence("b")
    world.call(heartbeats.stop, "c")
    world.call(roles.begin_removal, "d")
    world.register("e", cores=1)

    assert cluster.get(world.view).ready_millicores == 3000


def test_a_node_is_forgotten_only_once_it_is_leaving_and_its_tasks_have_moved(world):
    world.start()
    world.join("b")
    world.call(roles.finish_removal, "b")
    world.call(roles.begin_removal, "a")
    world.call(roles.finish_removal, "a")
    assert world.node("a") and world.node("b")

    world.settle()
    world.call(roles.finish_removal, "a")

    assert [task.node for task in world.running()] == ["b"]
    with raises_code("node_not_in_cluster", "node a"):
        world.register("a")


def test_the_only_manager_cannot_leave(world):
    with raises_code("last_manager"):
        world.call(roles.begin_removal, "a")


def test_the_last_manager_that_is_staying_cannot_leave(world):
    world.join("b")
    world.call(roles.begin_removal, "a")

    with raises_code("last_manager", "b is"):
        world.call(roles.begin_removal, "b")


def test_a_node_is_found_by_its_name_or_a_unique_prefix_of_its_id(world):
    for node_id, name in {"f000a": "east", "f000b": "west"}.items():
        world.call(join.enrol, world.invite(), join_request(node_id, name))

    assert [nodes.resolve(world.view, reference).id for reference in ("west", "f000a")] == ["f000b", "f000a"]
    with raises_code("ambiguous_id"):
        nodes.resolve(world.view, "f000")
    for unknown in ("", "e", "f", "f001"):
        with pytest.raises(NotFound):
            nodes.resolve(world.view, unknown)


def test_a_removed_nodes_name_is_never_taken_for_the_start_of_anothers_id(world):
    for node_id, name in {"beef01": "innocent", "other": "beef"}.items():
        world.call(join.enrol, world.invite(), join_request(node_id, name))
    world.call(roles.begin_removal, "other")
    world.call(roles.finish_removal, "other")

    with raises_code("node_removed"):
        nodes.resolve(world.view, "beef")


def test_the_last_manager_to_stop_gets_its_five_minutes_though_it_has_no_quorum_to_tell(world):
    world.join("b")
    world.join("c")
    world.call(heartbeats.stop, "a")
    world.call(heartbeats.stop, "b")
    world.wait(1, renewing=["c"])

    world.wait(290)

    assert world.node("c").state == "ready"


def test_a_cordoned_node_keeps_its_tasks_and_is_given_no_more_even_after_a_restart(world):
    world.start("old")

    world.call(nodes.cordon, "a", True)
    world.register("a")
    world.start("new")

    assert [task.job for task in world.running()] == ["old"]
    assert (world.node("a").shown_state, cluster.get(world.view).ready_millicores) == ("cordoned", 0)
    world.call(nodes.cordon, "a", False)
    world.settle()
    assert [task.job for task in world.running()] == ["new", "old"]


def test_a_cordoned_node_that_is_down_is_shown_as_down(world):
    world.call(nodes.cordon, "a", True)

    world.silence("a")

    assert world.node("a").shown_state == "down"


def test_an_operators_labels_go_before_the_nodes_own_and_outlast_a_restart(world):
    world.register("a", zone="east", disk="ssd")

    world.call(nodes.label, "a", (("zone", "west"), ("disk", None), ("rack", "1")))
    world.register("a", zone="east", disk="ssd", gpu="yes")

    assert world.node("a").labels == {"gpu": "yes", "rack": "1", "zone": "west"}


def test_a_label_that_is_set_and_taken_away_leaves_nothing_behind(world):
    before = world.node("a")

    world.call(nodes.label, "a", (("rack", "1"),))
    world.call(nodes.label, "a", (("rack", None),))

    assert world.node("a") == before


def test_a_waiting_task_is_placed_once_a_node_has_its_label(world):
    world.start(constraints=(("zone", "east"),))
    assert world.running() == []

    world.call(nodes.label, "a", (("zone", "east"),))
    world.settle()

    assert [task.node for task in world.running()] == ["a"]


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("", "v", Invalid),
        ("a=b", "v", Invalid),
        ("node", "v", Invalid),
        ("k" * 257, "", TooLarge),
        ("k", "v" * 257, TooLarge),
    ],
    ids=["empty", "with =", "reserved", "long key", "long value"],
)
def test_a_bad_label_is_refused_from_an_operator_and_from_the_node(world, key, value, error):
    with pytest.raises(error):
        world.call(nodes.label, "a", ((key, value),))
    with pytest.raises(error):
        world.register("a", **{key: value})


def test_labels_cannot_pile_up_past_their_limit(world):
    world.call(nodes.label, "a", tuple((f"k{n}", "v") for n in range(nodes.MAX_LABELS)))

    with pytest.raises(TooLarge, match="64 labels"):
        world.call(nodes.label, "a", (("one-more", "v"),))


def test_a_recovered_manager_stays_cordoned_and_keeps_its_labels(world):
    world.call(nodes.cordon, "a", True)
    world.call(nodes.label, "a", (("zone", "east"),))

    restore.continue_history(world.transaction(), nodes.Node("a", "a", "a-key"), 0)
    world.register("a")

    assert (world.node("a").shown_state, world.node("a").labels) == ("cordoned", {"zone": "east"})


def test_a_node_that_offers_absurdly_many_cores_keeps_no_other_from_registering(world):
    world.register("a", cores=2**64 // 1000)

    world.join("b")

    assert world.node("b").state is NodeState.READY
