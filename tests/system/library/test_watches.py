"""Blocking watches, and `kv ls`, against real managers."""

import asyncio
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import statemachine as sm
from raftctl.cli.root import root
from statemachine.model.kv.store import MAX_VALUE
from statemachine.runtime.threads import Portal
from tests.system.harness import TIMEOUT, eventually
from transports.link import Link


@pytest.fixture
def store(node):
    with node.connect() as client:
        yield client.kv


@pytest.fixture
def prefix():
    return f"{secrets.token_hex(4)}/"


@pytest.fixture
def crossings(monkeypatch):
    """A list that grows each time that a blocking call waits for the client's thread."""
    calls, start = [], Portal.start
    monkeypatch.setattr(Portal, "start", lambda *args: calls.append(1) or start(*args))
    return calls


def test_a_blocking_watch_does_not_cross_threads_for_each_change(store, prefix, crossings):
    names = [f"{prefix}{number}" for number in range(1000)]
    store.transact(dict.fromkeys(names, "1"))
    watch = store.watch(prefix)
    assert [next(watch).key for _ in names] == names

    store.transact(dict.fromkeys(names, "2"))

    assert [next(watch).key for _ in names] == names
    assert len(crossings) < 10


def test_closing_a_blocking_watch_from_another_thread_ends_its_loop(store, prefix, crossings):
    watch = store.watch(prefix)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, watch)
        eventually(lambda: crossings)
        try:
            watch.close()
            assert reading.result(TIMEOUT) == []
        finally:
            store._runner.close()  # Otherwise a failure would leave the pool waiting for ever.


@pytest.mark.thorough
def test_a_runner_passes_on_each_change_as_it_comes(cluster):
    manager, runner = cluster.add(), cluster.add_runner()
    with manager.connect() as writer, runner.connect() as reader, reader.kv.watch("k") as changes:
        for number in range(50):
            writer.kv.put("k", value := bytes([number]) * 500)
            assert changes.next(TIMEOUT).value == value


def test_a_blocking_watch_starts_when_it_is_entered_and_can_time_out(store, prefix):
    first = store.put(prefix, "1")
    with store.watch(prefix, previous=True) as changes:
        second = store.put(prefix, "2")
        assert [next(changes), changes.next(TIMEOUT)] == [
            sm.Change(prefix, b"1", first),
            sm.Change(prefix, b"2", second, previous=b"1"),
        ]
        with pytest.raises(sm.Timeout):
            changes.next(timeout=0.01)
        store.delete(prefix)
        assert changes.next(TIMEOUT).previous == b"2"
    assert list(changes) == []


def test_listing_keys_on_the_command_line_downloads_no_value(node, store, prefix, monkeypatch, capsys):
    names = [f"{prefix}{number}" for number in range(3)]
    store.transact(dict.fromkeys(names, bytes(MAX_VALUE)))
    received, deliver = [], Link.deliver
    monkeypatch.setattr(Link, "deliver", lambda link, frame: received.append(len(frame)) or deliver(link, frame))

    root.main(["kv", "ls", prefix, "--data-dir", str(node.data_dir)], standalone_mode=False)

    assert capsys.readouterr().out.split() == names
    assert 0 < sum(received) < MAX_VALUE // 100


@pytest.mark.thorough
def test_a_large_put_to_two_thousand_watchers_takes_little_memory_and_causes_no_election(cluster, tmp_path):
    leader = cluster.form(3).leader()
    term, process, value = leader.status(TIMEOUT).term, psutil.Process(leader.pid), secrets.token_bytes(MAX_VALUE)
    with leader.connect() as owner:
        owner.users.add("watcher", role="writer", output=(path := tmp_path / "watcher.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"managers": [leader.address]}))

    async def watch_and_put():
        clients = [sm.connect_async(credentials=path, timeout=TIMEOUT) for _ in range(200)]
        try:
            for client in clients:
                await client.kv.put("k", "")
            watches = [client.kv.watch("k") for client in clients for _ in range(10)]
            await asyncio.gather(*map(anext, watches))

            async def gets_value(watch):
                return (await anext(watch)).value == value

            before, receiving = process.memory_info().rss, asyncio.gather(*map(gets_value, watches))
            await clients[0].kv.put("k", value)
            assert all(await receiving)
            return before
        finally:
            await asyncio.gather(*(client.close() for client in clients))

    before = asyncio.run(watch_and_put())

    assert peak_memory(leader.pid) - before < 128 * 2**20
    assert leader.status(TIMEOUT).term == term


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
