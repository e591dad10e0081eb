"""The commands of shared locks, semaphores, barriers and queues."""

import pytest

import statemachine as sm
from statemachine.kernel import SECOND
from statemachine.kernel.transaction import set_quota
from statemachine.model.cluster import restore, upgrades
from statemachine.model.cluster.nodes import Node
from statemachine.model.kv import barriers, closing, expiry, lock_views, locks, queues, sessions, store as kv
from tests.errors import raises_code
from tests.statemachine.model.world import World

TTL = 5 * SECOND
TABLES = (locks.contenders, locks.claims, locks.sharings, barriers.rounds, barriers.arrivals, queues.takers)


def contend(world, who, limit=None, name="it", wait=True):
    return world.call(locks.contend, name, f"s-{who}", TTL, wait, limit)


def arrive(world, who, parties=3):
    return world.call(barriers.arrive, "it", f"s-{who}", TTL, True, parties)


def take(world, who):
    return world.call(queues.take, "it", f"s-{who}", TTL, True)


def taken(world, who):
    return queues.taken(world.view, f"s-{who}")


def close(world, *who):
    for each in who:
        world.call(closing.close, f"s-{each}")


def granted(world):
    return {session[2:] for session, contender in world.view.items(locks.contenders) if contender.token}


def rows_left(world):
    return [row for table in TABLES for row in world.view.items(table)]


def test_readers_share_a_lock_but_do_not_overtake_a_writer(world):
    for who in "r1", "r2", "w", "r3", "r4":
        contend(world, who, None if who == "w" else locks.SHARED)

    for leaving, holders in ("r1", {"r2"}), ("r2", {"w"}), ("w", {"r3", "r4"}):
        close(world, leaving)
        assert granted(world) == holders
    close(world, "r3", "r4")
    assert rows_left(world) == []


def test_a_writer_that_gives_up_lets_the_readers_behind_it_in(world):
    for who in "r1", "w", "r2":
        contend(world, who, None if who == "w" else locks.SHARED)
    assert granted(world) == {"r1"}

    close(world, "w")

    assert granted(world) == {"r1", "r2"}


def test_many_readers_are_granted_in_steps(world):
    contend(world, "w")
    for number in range(300):
        contend(world, number, locks.SHARED)

    close(world, "w")
    counts = [len(granted(world))]
    while list(world.view.find(locks.by_due)):
        world.call(locks.grant_more, "it")
        counts.append(len(granted(world)))

    assert counts == [4, 260, 300]


def test_a_semaphore_has_at_most_its_limit_of_holders_and_serves_in_turn(world):
    for who in "abcde":
        contend(world, who, 2)

    for leaving, holders in ("c", "ab"), ("b", "ad"), ("a", "de"):
        close(world, leaving)
        assert granted(world) == set(holders)


def test_limits_that_disagree_are_refused_while_a_name_is_in_use(world):
    contend(world, "a", 2)
    arrive(world, "b", 3)

    for limit in 3, locks.SHARED:
        with raises_code("limit_differs", "it"):
            contend(world, "c", limit)
    with raises_code("limit_differs", "it"):
        arrive(world, "c", 2)

    close(world, "a", "b")
    assert contend(world, "c", 3) and arrive(world, "d", 1)


def test_a_holder_from_release_0_1_excludes_every_kind_and_is_listed():
    world = World(upgraded=False)
    token = world.call(locks.acquire, "it", "s-old", TTL, True)
    with raises_code("managers_outdated"):
        contend(world, "early", locks.SHARED)
    assert list(world.view.items(locks.claims)) == []
    upgrades.mark_done(world.transaction())

    contend(world, "reader", locks.SHARED)
    world.call(locks.acquire, "it", "s-older", TTL, True)

    assert [(each.token, each.since) for each in lock_views.inspect(world.view, "it").holders] == [(token, None)]
    close(world, "old")
    assert granted(world) == {"reader"}


def test_a_revoked_holder_keeps_the_lock_for_its_ttl_but_cannot_renew_or_write(world):
    token = contend(world, "a")
    contend(world, "b")
    with pytest.raises(sm.NotFound):
        world.call(locks.revoke, "it", token + 1)

    world.call(locks.revoke, "it", token)

    with raises_code("session_expired"):
        world.call(sessions.renew, "s-a")
    with pytest.raises(sm.LockLost):
        world.call(kv.put, "key", b"", if_held=locks.Grant("s-a", token))
    for seconds, holder in (4, "a"), (1, "b"):
        world.pass_time(seconds)
        world.call(expiry.expire_sessions, ("s-a",))
        assert granted(world) == {holder}


def test_revoking_one_of_several_holders_needs_its_token(world):
    tokens = [contend(world, who, 2) for who in "ab"]

    with pytest.raises(sm.Conflict):
        world.call(locks.revoke, "it", None)
    world.call(locks.revoke, "it", tokens[1])

    assert [each.revoked for each in lock_views.inspect(world.view, "it").holders] == [False, True]


def test_nothing_that_readers_see_of_locks_holds_a_sessions_id(world):
    for who in "secret1", "secret2":
        contend(world, who, 1)
    arrive(world, "secret3")

    found, _ = lock_views.page(world.view, "", "")

    assert [(lock.name, len(lock.holders), len(lock.waiters), lock.limit) for lock in found] == [("it", 1, 1, 1)]
    assert "secret" not in repr((found, list(world.view.items(locks.claims))))


def test_a_barrier_counts_only_those_who_still_wait_and_can_be_used_again(world):
    for who in "ab":
        arrive(world, who)
    close(world, "a")
    arrive(world, "c")
    assert world.call(barriers.withdraw, "s-c") is False
    arrive(world, "d")
    assert granted(world) == set()

    arrive(world, "e")
    arrive(world, "f")
    assert granted(world) == set("bde")
    assert world.call(barriers.withdraw, "s-b") is True
    close(world, *"bcde")
    arrive(world, "g")
    arrive(world, "h")

    assert granted(world) == set("fgh")
    close(world, *"fgh")
    assert rows_left(world) == []


def test_an_unfinished_item_returns_to_its_place_and_its_old_holder_cannot_finish_it(world):
    for value in b"1", b"2":
        world.call(queues.put, "it", value)
    take(world, "a")

    close(world, "a")
    for who in "bcd":
        take(world, who)

    assert [taken(world, who) for who in "bcd"] == [(b"1", 2), (b"2", 1), None]
    with pytest.raises(sm.LockLost):
        world.call(queues.finish, "s-a")
    world.call(queues.finish, "s-b")
    close(world, "b", "c")
    assert taken(world, "d") == (b"2", 2)
    assert len(list(world.view.items(queues.payloads))) == 1


def test_a_full_cluster_lets_its_queue_be_emptied(world):
    world.call(queues.put, "it", b"1")
    set_quota(world.transaction(), 1)

    with raises_code("quota_exceeded"):
        world.call(queues.put, "it", b"2")
    take(world, "a")
    with pytest.raises(sm.TooLarge):
        take(world, "b")
    world.call(queues.finish, "s-a")

    assert list(world.view.items(queues.items)) == []


def test_a_restore_keeps_items_and_holds_back_items_and_semaphores(world):
    world.call(queues.put, "it", b"1")
    take(world, "a")
    contend(world, "b", 2)
    arrive(world, "c")

    restore.continue_history(world.transaction(), Node("a", "a", "a-key"), 2 * SECOND)
    assert rows_left(world) == []
    take(world, "d")
    for who in "efg":
        contend(world, who, 2)
    assert granted(world) == set()

    world.pass_time(2)
    world.call(locks.end_hold)
    assert world.view.get(queues.backlogs, "it").due <= world.view.clock
    world.call(queues.deliver_more, "it")
    assert (granted(world), taken(world, "d")) == (set("def"), (b"1", 2))
    assert list(world.view.items(queues.backlogs)) == []
