"""`sm.connect` and `sm.connect_async`, against real daemons."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.system.harness import TIMEOUT

COUNT_WHAT_IS_LEFT = """
import asyncio, gc, json, sys, threading, psutil, statemachine as sm

def held():
    return threading.active_count(), psutil.Process().num_fds()

async def use_async():
    async with sm.connect_async(sys.argv[1]) as client:
        await client.kv.put("tidy", "async")
    assert asyncio.all_tasks() == {asyncio.current_task()}

gc.disable()
before = held()
with sm.connect(sys.argv[1]) as client:
    client.jobs.submit(sm.Job(name="tidy", command=["true"], files=[sm.__file__]))
    unfinished = client.jobs.watch("tidy")
    next(unfinished)
asyncio.run(use_async())
print(json.dumps([before, held()]))
"""


@pytest.fixture
def client(node):
    with node.connect() as connected:
        yield connected


def test_a_conditional_put_needs_the_current_revision(client):
    first = client.kv.put("rate", "10", if_revision=0)
    second = client.kv.put("rate", b"20", if_revision=first)

    with pytest.raises(sm.Conflict):
        client.kv.put("rate", b"30", if_revision=first)

    entry = client.kv.get("rate")
    assert (entry.key, entry.value, entry.revision) == ("rate", b"20", second)
    assert client.kv.delete("rate")
    assert client.kv.get("rate") is None


def test_threads_share_a_client_and_lose_no_update(client):
    def increment(_):
        while True:
            entry = client.kv.get("counter")
            try:
                return client.kv.put("counter", str(int(entry.value) + 1), if_revision=entry.revision)
            except sm.Conflict:
                continue

    client.kv.put("counter", "0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(40)))

    assert client.kv.get("counter").value == b"40"


def test_a_job_is_submitted_awaited_and_read(client):
    job = client.jobs.submit(sm.Job(name="report", command='echo "$RAFTCTL_ITEM"', each=["a", "b"]))

    assert client.jobs.wait(job.name, TIMEOUT).completed == 2
    assert [b"".join(client.jobs.output(task.id)) for task in client.jobs.tasks(job.name)] == [b"a\n", b"b\n"]


def test_a_wait_that_times_out_leaves_the_job_running(client, gate):
    client.jobs.submit(sm.Job(name="lengthy", command=gate.command()))

    with pytest.raises(sm.Timeout):
        client.jobs.wait("lengthy", timeout=0.05)

    gate.open()
    assert client.jobs.wait("lengthy", TIMEOUT).state == "succeeded"


@pytest.mark.parametrize(
    "fields",
    [
        {"command": []},
        {"command": ["echo", 1]},
        {"each": "abc"},
        {"each": [1]},
        {"resources": {"cpu": "1"}},
        {"env": {"A": 1}},
    ],
)
def test_a_malformed_job_is_invalid(client, fields):
    with pytest.raises(sm.Invalid):
        client.jobs.submit(sm.Job(**{"name": "malformed", "command": ["true"], **fields}))


async def test_the_async_client_does_the_same_awaited(node):
    client = await sm.connect_async(node.data_dir)
    async with client:
        revisions = await asyncio.gather(*(client.kv.put(f"many/{n:04}", str(n)) for n in range(1200)))
        await client.jobs.submit(sm.Job(name="awaited", command=["true"], completions=3))

        assert [entry.revision for entry in await client.kv.list("many/")] == revisions
        assert sorted([task.slot async for task in client.jobs.results("awaited")]) == [0, 1, 2]


def test_a_client_can_be_made_during_an_outage(cluster):
    node = cluster.node()
    with node.connect(timeout=0.1) as hasty, node.connect() as patient:
        with pytest.raises(sm.Unavailable, match="no node is running"):
            hasty.kv.put("key", "early")
        node.bootstrap()

        assert patient.kv.get("key") is None


def test_a_closed_client_says_so(client):
    client.close()

    with raises_code("client_closed"):
        client.kv.get("key")


def test_closing_leaves_no_thread_task_or_descriptor(node):
    command = [sys.executable, "-X", "dev", "-c", COUNT_WHAT_IS_LEFT, node.data_dir]

    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    assert "Warning" not in done.stderr and "Traceback" not in done.stderr, done.stderr
    before, after = json.loads(done.stdout)
    assert after == before


@pytest.mark.parametrize("target", ["127.0.0.1:7444", "a.example:7444", "[::1]:7444", "https://a.example", "ada.json"])
def test_an_address_or_a_file_in_place_of_a_data_directory_is_pointed_to_credentials(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ada.json").touch()

    with raises_code("not_a_data_directory", "credentials="):
        sm.connect(target)


def test_a_data_directory_may_be_named_like_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a:7444").mkdir()

    for target in ("a:7444", "./b:7444"):
        sm.connect(target).close()
