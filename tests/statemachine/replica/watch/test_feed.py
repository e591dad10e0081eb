import asyncio
from types import SimpleNamespace

from statemachine.replica.watch.feed import ChangeFeed


def write(table, key="k"):
    return SimpleNamespace(table=table, key=key)


def test_a_listener_gets_its_tables_writes_in_order_and_none_for_a_snapshot():
    feed, seen = ChangeFeed("abc"), []
    writes = [write("a", 1), write("c"), write("b"), write("a", 2)]

    with feed.subscription(seen.append, "a", "b"):
        feed.publish(1, writes)
    with feed.subscription(seen.append, "c"):
        feed.publish_snapshot(9)
    feed.publish(10, writes)

    assert seen == [writes[0], writes[2], writes[3], None]


async def test_a_change_is_not_missed_whether_it_comes_before_or_during_the_wait():
    feed = ChangeFeed("ab")
    changes = feed.changes("a")
    await anext(changes)

    feed.publish(1, [write("a")])
    async with asyncio.timeout(5):
        await anext(changes)

    waiting = asyncio.ensure_future(anext(changes))
    for index in (2, 3, 4):
        feed.publish(index, [write("b")])
        await asyncio.sleep(0)
    assert not waiting.done()
    feed.publish(5, [write("a"), write("a")])
    async with asyncio.timeout(5):
        await waiting
