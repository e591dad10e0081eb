from statemachine.model import events
from statemachine.model.cluster import heartbeats, nodes, restore, roles
from tests.statemachine.model.world import World


def read_all(world):
    found = []
    while page := events.page(world.view, found[-1].number if found else 0):
        assert len(page) <= events.PAGE
        found += page
    return found


def test_a_nodes_life_is_told_in_order_with_reasons(world):
    before = len(world.events("node"))

    world.join("r", nodes.RUNNER)
    world.call(nodes.cordon, "r", True)
    world.call(heartbeats.stop, "r")
    world.silence("r")
    world.call(roles.begin_removal, "r")
    world.call(roles.finish_removal, "r")

    assert world.events("node")[before:] == [
        "r joined as a runner, at r.test:7444",
        "r is ready: version 1.0, reached at r.test:7444",
        "r was cordoned",
        "r is stopped: its daemon was told to stop",
        "r is down: it was silent for 300s",
        "r was removed",
    ]


def test_a_busy_kind_loses_its_oldest_events_and_pushes_out_no_other(world):
    quiet = read_all(world)

    for term in range(events.KEPT_OF_A_KIND + 5):
        world.call(events.note_election, "a", term)

    kept = read_all(world)
    assert kept[: len(quiet)] == quiet != []
    assert [each.message for each in kept[len(quiet) :]] == [
        f"leads term {term}" for term in range(5, events.KEPT_OF_A_KIND + 5)
    ]
    assert kept[-1].number == events.latest(world.view)


def test_an_event_has_a_code_only_from_the_upgrade_on():
    world = World(upgraded=False)
    world.submit("before")
    world.upgrade()
    world.submit("after")

    assert [(each.subject, each.code) for each in read_all(world)[-2:]] == [
        ("before", None),
        ("after", "iteration_began"),
    ]


def test_a_long_message_is_cut_short(world):
    events.record(world.transaction(), "job", "job", "x" * 10_000, code="job_failed")

    assert read_all(world)[-1].message == "x" * 300


def test_a_recovery_says_why_a_kept_runner_is_down_and_removes_only_the_other_managers(world):
    world.join("b")
    world.join("r", nodes.RUNNER)
    before = events.latest(world.view)

    restore.continue_history(world.transaction(), nodes.Node("a", "a", "a-key"), 0)

    assert [f"{each.subject} {each.message}" for each in events.page(world.view, before)] == [
        "b was removed",
        "r is down: its session ended with a restore or a recovery",
        "a carries the cluster on, after a restore or a recovery",
    ]
