"""How runners are assigned to gateways.

The gateways are `a`, `b`, `c` and `d`, and the runners `r0`, `r1` and so on.
"""

from collections import Counter
from functools import partial
from math import ceil
from random import Random

import pytest

from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import gateways, heartbeats, join, nodes, roles
from statemachine.model.cluster.gateways import GatewayPreference
from tests.statemachine.model.world import NODE_TTL, join_request


def open_up(world, gateways):
    for gateway in gateways:
        if not world.node(gateway):
            world.join(gateway)
        world.call(nodes.declare, gateway, nodes.CommandSet(()))


def dial(world, runner, gateway="a", preference=GatewayPreference.ANY):
    if not world.node(runner):
        world.call(join.enrol, world.invite(role=nodes.RUNNER), join_request(runner))
    return world.call(gateways.assign, runner, gateway, preference)


def arrange(world, **counts):
    open_up(world, counts)
    for number, gateway in enumerate(Counter(counts).elements()):
        dial(world, f"r{number}", gateway, GatewayPreference.STAY)


def assignments(world):
    return {runner: each.gateway for runner, each in world.view.items(gateways.assignments)}


def loads(world):
    return {gateway: load.runners for gateway, load in world.view.items(gateways.loads)}


def one_round(world):
    """Returns how many runners moved."""
    before = assignments(world)
    world.call(gateways.rebalance)
    return len(assignments(world).items() - before.items())


def even_out(world):
    """Returns how many runners moved in each round."""
    moves = []
    while gateways.is_uneven(world.view):
        assert len(moves) < 100
        world.pass_time(2)
        moves.append(one_round(world))
    return moves


def test_no_gateway_is_given_more_than_its_share(world):
    open_up(world, "abc")

    for number in range(1, 31):
        dial(world, f"r{number}")
        assert max(loads(world).values()) == ceil(number / 3)


def test_a_runner_goes_to_the_first_gateway_clockwise_whichever_it_dialled(world):
    open_up(world, "abc")
    chosen = set()

    for runner in (f"r{number}" for number in range(12)):
        for dialled in "abc":
            assert dial(world, runner, dialled) == min("abc", key=partial(gateways.distance, runner))
            chosen.add(assignments(world)[runner])
            gateways.unassign(world.transaction(), runner)

    assert chosen == set("abc")


def test_a_runners_own_old_place_does_not_count_against_it(world):
    arrange(world, a=1, b=1)

    assert [dial(world, "r0", gateway) for gateway in "abab"] == ["a"] * 4
    assert loads(world) == {"a": 1, "b": 1}


def test_a_runner_that_dials_its_own_gateway_stays_if_that_has_room(world):
    open_up(world, "ab")

    for gateway in "ab":
        dial(world, "r0", gateway, GatewayPreference.STAY)
        assert dial(world, "r0", gateway) == gateway


@pytest.mark.parametrize(
    "closing", [heartbeats.stop, roles.begin_removal, roles.begin_demotion], ids=lambda command: command.name
)
def test_a_gateway_that_is_leaving_takes_no_runners_and_counts_in_no_share(world, closing):
    open_up(world, "abc")
    world.call(closing, "c")

    for number in range(6):
        dial(world, f"r{number}", "c")

    assert loads(world) == {"a": 3, "b": 3}


def test_a_manager_takes_no_runners_until_it_has_caught_up(world):
    open_up(world, "a")
    world.join("b")

    assert {dial(world, f"r{number}", "b") for number in range(4)} == {"a"}


def test_with_no_open_gateway_a_runner_stays_where_it_dialled(world):
    assert dial(world, "r0", "a") == "a"
    assert not gateways.is_uneven(world.view)


@pytest.mark.parametrize("preference", [GatewayPreference.STAY, GatewayPreference.STUCK])
def test_a_runner_that_asks_to_stay_does_even_at_a_full_gateway(world, preference):
    arrange(world, a=2, b=0)

    assert dial(world, "late", "a", preference) == "a"
    assert loads(world) == {"a": 3}


@pytest.mark.parametrize("kept_by", "abc")
def test_a_runner_that_stays_counts_there_at_once(world, kept_by):
    open_up(world, "abc")

    dial(world, "r0", kept_by, GatewayPreference.STAY)
    dial(world, "r1", kept_by)
    dial(world, "r2", kept_by)

    assert loads(world) == {"a": 1, "b": 1, "c": 1}


def test_the_assignment_of_a_runner_that_never_registers_is_freed(world):
    arrange(world, a=1)

    world.wait(NODE_TTL, renewing="a")

    assert assignments(world) == loads(world) == {}


def test_a_runner_that_is_promoted_or_removed_loses_its_assignment_and_gets_no_other(world):
    arrange(world, a=2)
    world.register("r0")

    world.call(roles.promote, "r0")
    world.call(roles.begin_removal, "r1")
    dial(world, "r0")
    dial(world, "r1")

    assert assignments(world) == loads(world) == {}


def test_a_stopping_gateway_hands_its_runners_off_and_moves_no_others(world):
    arrange(world, a=2, b=1, c=1)

    world.call(heartbeats.stop, "a")

    assert loads(world) == {"b": 2, "c": 2}
    assert (assignments(world)["r2"], assignments(world)["r3"]) == ("b", "c")


def test_a_large_hand_off_goes_on_in_further_commands(world, monkeypatch):
    monkeypatch.setattr(gateways, "_HANDED_OFF_AT_ONCE", 2)
    arrange(world, a=5, b=0)

    world.call(heartbeats.stop, "a")

    assert loads(world) == {"a": 3, "b": 2}
    assert [one_round(world), one_round(world)] == [2, 1]


def test_the_rebalancer_takes_over_the_runners_of_a_gateway_that_is_down(world):
    arrange(world, a=1, b=1, c=2)
    for runner in assignments(world):
        world.register(runner)

    world.silence("c")

    assert even_out(world) == [2]
    assert loads(world) == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("counts", "fewest"), [((2, 1, 1), 0), ((2, 1, 0), 1), ((4, 0, 0), 2), ((5, 5, 0), 3), ((9, 0, 0), 6)]
)
def test_the_rebalancer_moves_as_few_runners_as_it_can_and_one_at_a_time(world, counts, fewest):
    arrange(world, **dict(zip("abc", counts, strict=True)))

    assert even_out(world) == [1] * fewest
    assert one_round(world) == 0


def test_a_round_moves_a_hundredth_of_many_runners(world):
    arrange(world, a=300, b=0)

    assert one_round(world) == 3


def test_the_rebalancer_pauses_between_rounds_however_often_it_is_proposed(world):
    arrange(world, a=6, b=0)

    assert [one_round(world), one_round(world)] == [1, 0]
    world.pass_time(gateways.REBALANCE_INTERVAL / SECOND)
    assert one_round(world) == 1


def test_the_rebalancer_passes_over_a_runner_whose_move_has_just_failed(world):
    arrange(world, a=2, b=0)

    for stuck, other in [("r0", "r1"), ("r1", "r0")]:
        dial(world, other, "a", GatewayPreference.STAY)
        dial(world, stuck, "a", GatewayPreference.STUCK)
        one_round(world)
        assert assignments(world) == {stuck: "a", other: "b"}


def test_a_runner_whose_moves_keep_failing_is_left_alone_ever_longer_until_one_works(world):
    arrange(world, a=1)

    def pin_after(preference):
        dial(world, "r0", "a", preference)
        return max(0, world.view.get(gateways.assignments, "r0").pinned_until - world.view.clock) / SECOND

    assert [pin_after(GatewayPreference.STUCK) for _ in range(10)] == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert [pin_after(GatewayPreference.STAY), pin_after(GatewayPreference.STUCK)] == [0, 2]


def test_a_pinned_runner_is_moved_once_its_pin_ends_and_a_second_failure_doubles_it(world):
    arrange(world, a=0, b=0)
    dial(world, "r0", "a", GatewayPreference.STUCK)
    dial(world, "r1", "a", GatewayPreference.STUCK)

    assert one_round(world) == 0
    assert even_out(world) == [1]

    (moved,) = [runner for runner, gateway in assignments(world).items() if gateway == "b"]
    dial(world, moved, "a", GatewayPreference.STUCK)
    assert world.view.get(gateways.assignments, moved).pin == 4 * SECOND


@pytest.mark.parametrize("seed", range(10))
def test_after_any_comings_and_goings_the_counts_are_true_and_even_out(world, seed):
    random = Random(seed)
    open_up(world, "abcd")

    for _ in range(150):
        runner, gateway = f"r{random.randrange(15)}", random.choice("abcd")
        match random.choice(["arrive"] * 4 + ["stay", "stuck", "leave", "close", "open", "open", "rebalance"]):
            case "arrive":
                chosen, open_ = dial(world, runner, gateway), gateways.open_gateways(world.view)
                assert not open_ or open_[chosen] <= ceil(len(assignments(world)) / len(open_))
            case "stay" | "stuck" as preference:
                assert dial(world, runner, gateway, GatewayPreference(preference)) == gateway
            case "leave" if world.node(runner):
                world.call(heartbeats.stop, runner)
            case "close":
                world.call(heartbeats.stop, gateway)
            case "open":
                world.register(gateway)
            case "rebalance":
                world.pass_time(1)
                one_round(world)
        assert loads(world) == Counter(assignments(world).values())

    world.register("a")
    even_out(world)
    counts = gateways.open_gateways(world.view).values()
    assert sum(counts) == len(assignments(world))
    assert max(counts) - min(counts) <= 1


def with_many_runners(world):
    """Every runner is at `b`, and has registered."""
    arrange(world, a=0, b=gateways.MANY_RUNNERS + 8)
    for number in range(gateways.MANY_RUNNERS + 8):
        world.register(f"r{number}")


def test_many_runners_whose_gateway_falls_silent_get_one_more_ttl_and_no_other(world):
    with_many_runners(world)

    world.wait(NODE_TTL, renewing=["a"])
    assert (world.node("b").state, world.node("r0").state) == ("down", "ready")

    world.wait(NODE_TTL, renewing=["a"])
    assert world.node("r0").state == "down"


def test_a_silent_runner_of_a_live_gateway_gets_no_more_time(world):
    with_many_runners(world)

    world.wait(NODE_TTL, renewing=["a", "b"])

    assert world.node("r0").state == "down"


def test_only_many_runners_spread_their_dials_and_never_past_half_a_ttl(world):
    with_many_runners(world)

    assert gateways.redial_spread(world.view, "a") == 0 < gateways.redial_spread(world.view, "b") <= NODE_TTL / 2


def test_no_more_of_many_runners_are_sent_to_a_gateway_that_one_could_not_reach(world):
    with_many_runners(world)
    dial(world, "r0", "b", GatewayPreference.STUCK)

    assert one_round(world) == 0
    world.pass_time(1)
    assert one_round(world) == 1
