"""Streams of watches on one store, with links that the test controls: ranges, pages, transactions and the budget."""

import asyncio
from random import Random

import msgspec
import pytest

import statemachine as sm
from statemachine.model.kv import keys, store as kv, transactions
from statemachine.model.kv.keys import Range
from statemachine.protocol.requests.store import NextChanges
from statemachine.protocol.requests.watches import AddWatch, AdjustWatches, Events
from statemachine.replica.watch import budget, history, streams
from statemachine.replica.watch.index import RangeIndex
from transports.memory import MemoryLink


class StalledLink(MemoryLink):
    """A link whose client reads nothing once it has been sent a page, until `reads` is set."""

    def __init__(self):
        super().__init__()
        self.other, self.reads, self.unsent = self, asyncio.Event(), 0

    async def drain(self):
        if self.unsent:
            await self.reads.wait()
            self.unsent = 0

    def _disconnect(self):
        self.reads.set()


@pytest.fixture
def play(form):
    """Runs a coroutine function with a manager's watches and a client of that manager."""
    cluster = form(1, checked=False)

    async def begin(story):
        await story(streams.KeyWatches(cluster.leader().member.store), cluster.client(cluster.leader()))

    return lambda story: cluster.complete(begin(story))


def watching(shared, span, link=None, after=None):
    stream = streams.WatchStream(shared, link or StalledLink())
    stream.add(AddWatch(0, 0, span, shared.store.state.counter if after is None else after))
    return stream


async def next_page(stream, timeout=0):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(await stream.next_events(timeout)), type=Events)


def random_key(chance):
    return bytes(chance.choices(b"ab\xff", k=chance.randint(1, 3)))


def random_range(chance):
    start = random_key(chance)
    return chance.choice([Range(start), keys.under(start[:-1]), Range(start, b""), Range(start, random_key(chance))])


def test_the_index_finds_exactly_the_ranges_that_hold_a_key():
    chance, index, present = Random(0), RangeIndex(), set()
    for _ in range(3000):
        if (span := random_range(chance)) in present:
            index.remove(span)
        else:
            index.add(span, span)
        present ^= {span}
        found = index.holding(key := random_key(chance))
        assert len(found) == len(set(found)) and set(found) == {span for span in present if key in span}


@pytest.mark.parametrize("seed", range(5))
def test_every_watch_gets_its_ranges_writes_in_order_and_no_position_runs_ahead(play, monkeypatch, seed):
    for module, name, small in ((history, "BLOCK", 4), (streams, "_TOPIC_REVISIONS", 4), (streams, "PAGE_BYTES", 150)):
        monkeypatch.setattr(module, name, small)
    chance = Random(seed)

    async def story(shared, client):
        state, stream = shared.store.state, streams.WatchStream(shared, StalledLink())
        asked, seen, current = [], [], set()

        def expected(number, through):
            span, after = asked[number]
            kept = [each for each in state.journal.changes if after < each.revision <= through]
            return [each.revision for each in kept if keys.as_bytes(each.key) in span]

        async def read():
            page = await next_page(stream)
            for delivery in page.deliveries:
                following = next((each for each in state.journal.changes if each.revision > delivery.through), None)
                assert delivery.is_partial == bool(following and following.transaction <= delivery.through)
                for number in delivery.watches:
                    seen[number] += [event.revision for event in delivery.events]
                    assert seen[number] == expected(number, delivery.through)
                    (current.add if delivery.is_current else current.discard)(number)
            assert all(set(seen[number]) >= set(expected(number, page.through)) for number in current)
            return page.deliveries

        for _ in range(60):
            await client.kv.transact({keys.as_text(random_key(chance)): chance.choice(["v", None]) for _ in range(5)})
            if chance.random() < 0.3:
                asked.append((random_range(chance), chance.randint(state.journal.floor, state.counter)))
                seen.append([])
                stream.add(AddWatch(0, len(asked) - 1, *asked[-1], previous=chance.random() < 0.5))
            stream.adjust(AdjustWatches(0, [chance.randrange(20)], chance.sample(range(20), 3), []))
            for _ in range(chance.randrange(6)):
                await read()
        stream.adjust(AdjustWatches(0, [], list(range(len(asked))), []))
        while await read():
            pass
        assert any(seen) and seen == [expected(number, state.counter) for number in range(len(asked))]

    play(story)


def test_a_page_ends_between_transactions_and_says_so_if_it_cannot(play):
    async def story(shared, client):
        stream = watching(shared, keys.under(b""))
        for names in ("a", "bc", "def"):
            await client.kv.transact(dict.fromkeys(names, bytes(kv.MAX_VALUE)))

        sent = [each for _ in range(4) for each in (await next_page(stream)).deliveries]

        found = [(b"".join(event.key for event in each.events), each.is_partial) for each in sent]
        assert found == [(b"a", False), (b"bc", False), (b"de", True), (b"f", False)]

    play(story)


def test_a_watch_catches_up_from_history_in_bounded_steps(play):
    async def story(shared, client):
        start = shared.store.state.counter
        for batch in range(6):
            await client.kv.transact({f"{batch}/{number}": "" for number in range(1000)})
        stream, counts = watching(shared, keys.under(b""), after=start), []

        while deliveries := (await next_page(stream)).deliveries:
            counts.append(sum(len(each.events) for each in deliveries))

        assert sum(counts) == 6000 and max(counts) < 4000

    play(story)


def test_a_change_is_encoded_once_and_what_waits_to_be_sent_is_bounded(play, monkeypatch):
    monkeypatch.setattr(budget, "LIMIT", 4 * kv.MAX_VALUE)
    encoded, encode = [], history._encode
    monkeypatch.setattr(history, "_encode", lambda event: encoded.append(event.key) or encode(event))

    async def story(shared, client):
        async def serve(link):
            stream = watching(shared, Range(b"large"), link)
            page = await stream.push_events(2, lambda: None, lambda _: None)
            link.unsent = len(page.deliveries[0].events[0])

        links = [StalledLink() for _ in range(20)]
        serving = asyncio.gather(*map(serve, links))
        small = watching(shared, Range(b"small"))
        await asyncio.sleep(0.1)
        await client.kv.transact({"large": bytes(kv.MAX_VALUE), "small": "v"})
        await asyncio.sleep(1)
        assert [bool(link.unsent) for link in links] == [True] * 4 + [False] * 16
        assert (await next_page(small)).deliveries[0].events[0].key == b"small"

        for link in links[4:]:
            link.reads.set()
        await serving
        await asyncio.sleep(0.1)

        assert [link.closed.done() for link in links] == [True] * 4 + [False] * 16
        assert (sorted(encoded), shared.budget.used) == ([b"large", b"small"], 0)

    play(story)


def test_one_request_is_sent_a_bounded_window_of_pages_and_the_next_gets_the_rest(play):
    async def story(shared, client):
        stream, pages = watching(shared, Range(b"k")), []
        request = asyncio.create_task(stream.push_events(2, lambda: None, pages.append))
        written = [await client.kv.put("k", bytes(500)) for _ in range(100)]

        assert len(pages) > 10 and sum(len(msgspec.msgpack.encode(page)) for page in pages) <= budget.SMALL_PAGE // 2
        pages.append(request.result())
        pages.append(await stream.push_events(2, lambda: None, pages.append))

        decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(pages), type=list[Events])
        assert [event.revision for page in decoded for each in page.deliveries for event in each.events] == written

    play(story)


def test_a_transaction_is_not_split_to_fit_in_the_window(play):
    async def story(shared, client):
        stream, pushed = watching(shared, keys.under(b"")), []
        await client.kv.transact(dict.fromkeys("abcd", bytes(budget.SMALL_PAGE // 4)))

        (delivery,) = (await stream.push_events(2, lambda: None, pushed.append)).deliveries

        assert len(delivery.events) == 4 and not any(page.deliveries for page in pushed)

    play(story)


def test_a_connection_has_a_limit_of_watches_over_all_of_its_streams(play, monkeypatch):
    monkeypatch.setattr(streams, "MAX_WATCHES", 2)

    async def story(shared, _):
        link = StalledLink()
        first, second = (watching(shared, Range(b"k"), link) for _ in range(2))
        with pytest.raises(sm.TooLarge, match="watches"):
            watching(shared, Range(b"k"), link)
        first.close()
        with pytest.raises(sm.Invalid):
            second.add(AddWatch(0, 0, Range(b"k"), 0))
        with pytest.raises(sm.TooLarge, match="key"):
            second.add(AddWatch(0, 1, Range(bytes(2 * keys.MAX_KEY)), 0))
        second.add(AddWatch(0, 1, Range(b"k"), 0))

    play(story)


def test_a_client_of_release_0_1_is_told_when_it_has_fallen_behind(play):
    async def story(shared, client):
        older, _, newer = [await client.kv.put("k", "v") for _ in range(3)]
        await client._caller.call(transactions.compact, newer)
        with pytest.raises(sm.FellBehind):
            await shared.next_changes(StalledLink(), NextChanges("k", older, 1))

    play(story)
