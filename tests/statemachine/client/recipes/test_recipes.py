"""The async client's shared locks, semaphores, barriers, queues and listings, on the simulated cluster."""

import asyncio

import pytest

import statemachine as sm
from statemachine.model.kv import lock_views, locks, queues
from tests.errors import raises_code


def start(cluster, work):
    task = cluster.clients.create_task(work)
    cluster.world.run(0.5)
    return task


def test_a_writers_release_reaches_more_readers_than_one_command_grants(cluster):
    client = cluster.client()
    writer, reader = client.lock("it"), client.lock("it", shared=True)
    cluster.complete(writer.acquire())
    readers = [start(cluster, reader.acquire()) for _ in range(10)]
    assert not any(task.done() for task in readers)

    cluster.complete(writer.release())

    cluster.await_(lambda: all(task.done() for task in readers))
    assert len({task.result().token for task in readers}) == 10
    for _ in readers:
        cluster.complete(reader.release())
    assert cluster.complete(client.locks.list()) == []
    with pytest.raises(sm.Invalid):
        cluster.complete(reader.release())


def test_tasks_that_share_a_semaphore_object_each_release_their_own_place(cluster):
    client = cluster.client()
    semaphore = client.semaphore("it", 2)

    async def hold(seconds):
        async with semaphore as held:
            await asyncio.sleep(seconds)
            return await client.kv.put("key", b"", if_held=held)

    tasks = [start(cluster, hold(seconds)) for seconds in (3, 1, 3)]

    cluster.await_(lambda: all(task.done() for task in tasks))
    assert all(task.result() for task in tasks)


def test_a_watch_shows_each_elected_value_and_a_revoked_leader_steps_down(cluster):
    client, leaders = cluster.client(), []

    async def campaign(value):
        async with client.elect("it", asyncio.Event().wait, value=value):
            await asyncio.Event().wait()

    async def follow():
        async for lock in client.locks.watch("it"):
            if (values := [holder.value for holder in lock.holders]) not in leaders[-1:]:
                leaders.append(values)

    tasks = [start(cluster, work) for work in (follow(), campaign("a"), campaign("b"))]
    cluster.complete(client.locks.revoke("it"))

    cluster.await_(lambda: leaders == [[], ["a"], ["b"]])
    assert not any(task.done() for task in tasks)


def test_a_listing_has_every_lock_under_its_prefix(cluster, monkeypatch):
    monkeypatch.setattr(lock_views, "_PAGE", 2)
    client, names = cluster.client(), ["a", "b", "b/1", "b/2", "b/3", "b/4", "c"]
    for name in names:
        cluster.complete(client.lock(name).acquire())

    for prefix, expected in ("", names), ("b", names[1:-1]), ("d", []):
        assert [lock.name for lock in cluster.complete(client.locks.list(prefix))] == expected


def test_a_waiter_that_times_out_is_not_counted_at_a_barrier(cluster):
    barrier = cluster.client().barrier("it", 2)
    for timeout in 0, 1:
        with pytest.raises(sm.Timeout, match="it"):
            cluster.complete(barrier.wait(timeout))

    first = start(cluster, barrier.wait())
    assert not first.done()
    cluster.complete(barrier.wait(0))

    cluster.await_(first.done)
    first.result()


def test_before_the_upgrade_only_plain_locks_are_granted(cluster, monkeypatch):
    monkeypatch.setattr(locks, "journal", type("Outdated", (), {"is_saved": lambda _: False}))
    client = cluster.client()
    changes = client.locks.watch("it")
    assert cluster.complete(anext(changes)).holders == ()
    change = start(cluster, anext(changes))

    held = cluster.complete(client.lock("it").acquire())

    cluster.await_(change.done)
    assert [(each.token, each.since) for each in change.result().holders] == [(held.token, None)]
    with raises_code("lock_not_free"):
        cluster.complete(client.lock("it", timeout=0).acquire())
    for refused in (
        client.semaphore("other", 2).acquire(),
        client.queue("it").put(b""),
        client.barrier("it", 1).wait(),
        client.elect("other", asyncio.Event().wait, value="a").__aenter__(),
    ):
        with raises_code("managers_outdated"):
            cluster.complete(refused)


@pytest.mark.parametrize(
    "use",
    [
        lambda client: client.semaphore("it", 0).acquire(),
        lambda client: client.semaphore("it", None).acquire(),
        lambda client: client.semaphore("it", 1001).acquire(),
        lambda client: client.lock("", shared=True).acquire(),
        lambda client: client.barrier("it", 0).wait(),
        lambda client: client.barrier("it", 2).wait(-1),
        lambda client: client.queue("").put(b""),
        lambda client: client.queue("it").put(7),
        lambda client: client.elect("it", print, value=b"bytes").__aenter__(),
    ],
)
def test_bad_arguments_are_refused(cluster, use):
    with pytest.raises(sm.Invalid):
        cluster.complete(use(cluster.client()))


def test_a_task_releases_the_place_that_it_acquired_through_a_task_of_its_own(cluster):
    client = cluster.client()
    semaphore = client.semaphore("it", 2)

    async def hold(seconds):
        held = await asyncio.ensure_future(semaphore.acquire())  # `wait_for` does this before Python 3.12.
        await asyncio.sleep(seconds)
        await client.kv.put("key", b"", if_held=held)
        await semaphore.release()

    tasks = [start(cluster, hold(seconds)) for seconds in (3, 1)]

    cluster.await_(lambda: all(task.done() for task in tasks))
    assert [task.exception() for task in tasks] == [None, None]


def test_a_revoked_holder_cannot_tie_a_key_to_its_lock(cluster):
    client = cluster.client()
    held = cluster.complete(client.lock("it").acquire())

    cluster.complete(client.locks.revoke("it"))

    with raises_code("session_expired"):
        cluster.complete(client.kv.put("key", b"", session=held))


def test_a_queue_is_counted_and_cleared_except_for_the_items_that_are_taken(cluster, monkeypatch):
    monkeypatch.setattr(queues, "_CLEARED_AT_ONCE", 2)
    client = cluster.client()
    queue, other = client.queue("mail"), client.queue("other")
    for each in *[queue] * 6, other:
        cluster.complete(each.put("text"))
    taking = queue.take()
    assert cluster.complete(taking.__aenter__()).value == b"text"

    assert cluster.complete(queue.count()) == 5
    assert cluster.complete(client.queues()) == [sm.QueueInfo("mail", 5, 1, 24), sm.QueueInfo("other", 1, 0, 4)]
    assert cluster.complete(queue.clear()) == 5

    cluster.complete(taking.__aexit__(None, None, None))
    assert cluster.complete(client.queues()) == [sm.QueueInfo("other", 1, 0, 4)]


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["timed out", "cancelled"])
def test_a_taker_that_gives_up_before_it_gets_the_item_uses_no_attempt(cluster, is_cancelled):
    queue, attempts, limit = cluster.client().queue("mail"), [], 0.0001
    cluster.complete(queue.put("text"))

    async def take_and_fail():
        async with (
            asyncio.timeout(limit if is_cancelled else None),
            queue.take(None if is_cancelled else limit) as item,
        ):
            attempts.append(item.attempt)
            raise KeyError

    while len(attempts) < 2:
        with pytest.raises((sm.Timeout, TimeoutError, KeyError)):
            cluster.complete(take_and_fail())
        limit *= 1.2

    assert attempts == [1, 2]
