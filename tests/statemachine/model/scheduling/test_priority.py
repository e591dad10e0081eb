"""Who gets the next free room, and when a node is kept free for a large task."""

from collections import Counter
from functools import partial
from random import Random

import pytest

from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs
from statemachine.model.resources import Resources
from tests.statemachine.kernel.bench import NOW
from tests.statemachine.model.scheduling.test_devices import offer
from tests.statemachine.model.service_world import ServiceWorld, service
from tests.statemachine.model.world import CORE, spec

HALF, WHOLE = Resources(500), Resources(2000)


def sweep(world, name, needs=CORE, **fields):
    world.start(name, **{"slots": 100, "concurrency": 100} | fields, needs=needs)


def start_as(world, user, name, **fields):
    world.caller = f"user:{user}"
    world.submit(name, **fields)
    world.caller = None
    world.settle()


def at(world, second):
    """Give the commands from now on this time."""
    world.apply = partial(type(world).apply, world, now=NOW + second)


def running(world):
    return Counter(task.job for task in world.running())


def end_one(world, job=None):
    """End the task that was placed first, and return the jobs of the tasks that are placed as a result."""
    before = world.running()
    world.report(
        min((task for task in before if job in (None, task.job)), key=lambda task: task.placed_at), "succeeded"
    )
    world.settle()
    return [task.job for task in world.running() if task not in before]


def test_the_next_free_room_goes_to_the_highest_priority_and_nothing_is_preempted(world):
    sweep(world, "usual")
    sweep(world, "idle", priority=-1)
    sweep(world, "urgent", priority=5, slots=3)
    assert running(world) == {"usual": 2}
    world.reason("behind_other_job", "urgent", 5, job="usual")
    assert "behind_other_job" not in world.why("urgent")

    assert [end_one(world, job) for job in ("usual", "usual", "urgent", "urgent")] == [["urgent"]] * 3 + [["usual"]]


def test_room_waits_for_an_urgent_job_that_has_yet_to_create_its_next_tasks(world):
    world.call(nodes.cordon, "a", True)
    sweep(world, "usual")
    sweep(world, "urgent", priority=1, slots=500, concurrency=500)

    world.join("b", cores=200)
    world.settle()

    assert running(world) == {"urgent": 200}


def test_an_urgent_job_at_its_concurrency_or_that_fits_nowhere_holds_up_nobody(world):
    sweep(world, "limited", HALF, priority=9, concurrency=1)
    sweep(world, "huge", Resources(8000), priority=9)
    sweep(world, "blocked", WHOLE, priority=9, after=("huge",))
    sweep(world, "usual", HALF)

    assert running(world) == {"limited": 1, "usual": 3}
    assert world.why("usual") == ["no_node_available"]


@pytest.mark.parametrize("elections", [False, True])
def test_users_take_turns_at_a_single_slot_and_then_their_jobs(world, elections):
    world.call(nodes.cordon, "a", True)
    world.join("b", role=nodes.RUNNER)
    for user, name in ("alice", "a1"), ("alice", "a2"), ("alice", "a3"), ("bob", "b1"):
        start_as(world, user, name, needs=WHOLE, slots=9)
    order = list(running(world))

    for _ in range(7):
        if elections:
            world.elect()
        order += end_one(world)

    assert order == ["a1", "b1", "a2", "b1", "a3", "b1", "a1", "b1"]
    world.reason("taking_turns", "a", job="a1")


def test_a_user_with_many_jobs_gets_no_more_room_than_one_with_few(world):
    world.join("b", role=nodes.RUNNER, cores=8)
    world.call(nodes.cordon, "b", True)
    for user, name in (*(("alice", f"a{number}") for number in range(8)), ("bob", "b")):
        start_as(world, user, name, needs=CORE, slots=1 if user == "alice" else 9, concurrency=9)

    world.call(nodes.cordon, "b", False)
    world.settle()

    assert running(world)["b"] == 4


@pytest.mark.parametrize(("priority", "most"), [(1, 4), (0, 8)])
def test_a_large_task_is_not_starved_by_a_stream_of_small_jobs(world, priority, most):
    for number in range(4):
        world.start(f"small-{number}", needs=HALF)
    world.start("large", needs=WHOLE, priority=priority)
    for second in range(1, 100):
        at(world, second)
        world.start(f"later-{second}", needs=HALF)
        if "large" in end_one(world):
            break

    assert running(world) == {"large": 1}
    assert second <= most


def test_why_names_the_job_for_which_a_node_is_kept_free(world):
    sweep(world, "small", HALF)
    world.start("large", needs=WHOLE)

    assert end_one(world) == []
    world.reason("behind_other_job", "large", job="small")


def test_one_waiting_task_reserves_one_node_and_stopping_it_frees_that(world):
    world.join("b")
    sweep(world, "small", HALF)
    world.start("large", needs=WHOLE, priority=1)

    for node in "ab":
        world.report(next(task for task in world.running() if task.node == node), "succeeded")
        world.settle()
    assert running(world) == {"small": 7}
    world.stop("large")

    assert running(world) == {"small": 8}


def test_a_reservation_moves_from_a_node_with_a_long_task_to_one_that_will_empty(world):
    world.start("long", needs=HALF)
    world.join("b")
    sweep(world, "small", HALF)
    world.start("large", needs=WHOLE, priority=1)

    for node in "abbbb":
        world.report(next(task for task in world.running() if (task.node, task.job) == (node, "small")), "succeeded")
        world.settle()

    assert running(world) == {"long": 1, "large": 1, "small": 3}


def test_a_node_that_is_reserved_for_its_gpus_still_runs_tasks_that_need_none(world):
    offer(world, "0", "1")
    sweep(world, "single", Resources(100), gpus=1)
    world.start("pair", gpus=2, priority=1)

    assert end_one(world) == []
    world.start("plain")

    assert running(world) == {"single": 1, "plain": 1}
    assert end_one(world, "single") == ["pair"]


def test_an_urgent_global_job_gets_a_node_that_is_full_while_others_have_room(world):
    sweep(world, "small", HALF, constraints=(("node", "a"),))
    world.join("b", cores=4)
    world.start("everywhere", needs=WHOLE, mode="global", priority=1)

    assert [end_one(world, "small") for _ in range(4)] == [[], [], [], ["everywhere"]]


def test_no_node_is_reserved_beside_a_service_that_leaves_too_little():
    world = ServiceWorld()
    world.deploy(service(needs=HALF))
    world.start("large", needs=WHOLE, priority=1)

    sweep(world, "small", HALF)

    assert running(world) == {"web": 3, "small": 9}


def test_a_change_of_priority_alone_restarts_nothing_and_takes_effect_at_once(world):
    world.apply_jobs(*(spec(name, slots=9, needs=CORE) for name in "xy"))
    before = world.running()

    world.apply_jobs(spec("y", slots=9, needs=CORE, priority=1))

    assert world.running() == before
    assert end_one(world, "x") == ["y"]
    assert jobs.spec_for_runner(world.view, "y", 1).priority == 0


def test_a_change_of_a_services_priority_replaces_no_task():
    world = ServiceWorld()
    world.deploy(service())
    before = world.running()

    world.deploy(service(priority=3))

    assert world.running() == before


def test_a_job_that_has_had_a_turn_is_not_starved_by_ever_newer_jobs(world):
    sweep(world, "old", WHOLE)
    world.start("new-0", needs=WHOLE)
    order = []

    for second in range(1, 7):
        at(world, second)
        world.start(f"new-{second}", needs=WHOLE)
        order += end_one(world)

    assert order.count("old") == 2


@pytest.mark.parametrize("seed", range(10))
def test_a_large_task_gets_a_node_whichever_tasks_of_two_users_end(world, seed):
    random = Random(seed)
    for node in "bc":
        world.join(node, role=nodes.RUNNER)
    world.call(nodes.cordon, "a", True)
    for user in "alice", "bob":
        start_as(world, user, user, needs=Resources(250), slots=1000, concurrency=1000)

    for step in range(220):
        if step == 20:
            start_as(world, "alice", "large", needs=WHOLE)
        if "large" in running(world):
            return
        world.report(random.choice(world.running()), "succeeded")
        world.settle()
    raise AssertionError("the large task is still waiting")


@pytest.mark.parametrize("seed", range(20))
def test_reservations_never_keep_each_other_waiting(world, seed):
    random = Random(seed)
    for node in "bc":
        world.join(node, role=nodes.RUNNER)
        offer(world, "0", "1", node=node)
    names = [f"j{number}" for number in range(12)]

    while names or world.running():
        if names and random.random() < 0.7:
            shape = random.choice([{"slots": 3}, {"slots": 3, "concurrency": 1}, {"mode": "global"}, {}])
            needs = {"needs": random.choice([HALF, CORE, WHOLE]), "gpus": random.choice([0, 0, 1, 2])}
            start_as(world, random.choice(["al", "bo"]), names.pop(), priority=random.randrange(2), **shape, **needs)
        elif placed := world.running():
            world.report(random.choice(placed), "succeeded")
            world.settle()

    assert set(world.states().values()) == {"succeeded"}
