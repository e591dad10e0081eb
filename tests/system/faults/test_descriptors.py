"""A node under a hard limit of 1,024 descriptors refuses the clients that it has no room for, and goes on."""

import asyncio
import contextlib
import resource
import time

import pytest

import statemachine as sm
from statemachine.runtime.threads import LoopThread
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import Program, add_user
from tests.system.runner.helpers import submit

pytestmark = pytest.mark.thorough

LIMIT = 1024
LIMITED = ["sh", "-c", f'ulimit -n {LIMIT}; exec "$@"', "sh"]


class Crowd:
    """Clients that stay connected until this is closed."""

    def __init__(self):
        self._thread, self._clients = LoopThread(), []

    def connect(self, count, **where):
        """Dial once for each client, and return the errors of those that were refused."""

        async def connect_one(turns):
            async with turns:
                self._clients.append(client := sm.connect_async(**where))
                try:
                    await client._caller._connection.channel()
                except sm.Unavailable as error:
                    return str(error)
                return None

        async def connect_all():
            turns = asyncio.Semaphore(16)
            return [error for error in await asyncio.gather(*(connect_one(turns) for _ in range(count))) if error]

        return self._thread.run(connect_all)

    def close(self):
        async def close_all():
            await asyncio.gather(*(client.close() for client in self._clients))

        self._thread.run(close_all)
        self._thread.close()


@pytest.fixture
def crowd():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.closing(Crowd()) as made:
        yield made
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def names_the_limit(error):
    return f"{LIMIT} file descriptors" in error and "LimitNOFILE" in error


def snapshots(node):
    return set((node.data_dir / "raft").glob("snapshot-*"))


@pytest.mark.parametrize("remote", [False, True], ids=["socket", "port"])
def test_extra_clients_are_refused_and_told_why_and_the_daemon_goes_on(cluster, crowd, tmp_path, remote):
    manager = cluster.add(prefix=LIMITED)
    with manager.connect(timeout=TIMEOUT) as early:
        where = {"credentials": add_user(early, "reader", tmp_path)[1]} if remote else {"data_dir": manager.data_dir}
        invites, before = [early.nodes.invite(role=role) for role in ("runner", "manager")], snapshots(manager)

        refused = crowd.connect(1100, **where)

        assert 800 < len(refused) < 1100
        assert all(map(names_the_limit, refused))
        with early.lock("held", ttl=2) as held:  # Its renewals dial only now.
            time.sleep(3)
            assert not held.lost.is_set()
        assert early.jobs.wait(submit(early.jobs, ["true"], completions=8), TIMEOUT).state == "succeeded"
        for _ in range(36):
            early.kv.put("large", bytes(2**20))
        eventually(lambda: snapshots(manager) - before)
        for invite in invites:
            node = cluster.node()
            node.run("join", invite.peer, "--code", invite.code, "--name", node.name, "--listen", node.listen)
        with pytest.raises(sm.Unavailable) as refusal, sm.connect(**where, timeout=2) as late:
            late.kv.put("key", b"value")
        assert names_the_limit(str(refusal.value))
        assert manager.json("status")["node"]["pid"] == manager.pid
        manager.stop()


def test_a_runner_counts_the_links_that_it_opens_for_its_local_clients(cluster, crowd):
    manager, runner = cluster.add(), cluster.add_runner(prefix=LIMITED)

    refused = crowd.connect(600, data_dir=runner.data_dir)

    assert len(refused) > 400
    assert all(map(names_the_limit, refused))
    manager.run("run", "--node", runner.name, "--", "true")
    assert runner.json("status")["healthy"]
    runner.stop()


def test_a_remote_client_that_is_refused_tries_the_other_managers(cluster, crowd, tmp_path):
    full, _ = cluster.add(prefix=LIMITED), cluster.add()
    with full.connect() as client:
        _, credentials = add_user(client, "reader", tmp_path)
    assert crowd.connect(300, data_dir=full.data_dir)

    assert crowd.connect(50, credentials=credentials) == []


def test_a_replica_leaves_room_in_its_program_and_serves_again_after_the_program_has_used_it_all(cluster, crowd):
    data_dir = cluster.root / "replica"
    program = Program(cluster, "few_descriptors", data_dir)
    assert program.hear() == "open"

    assert program.ask("200") == "done"
    assert [names_the_limit(error) for error in crowd.connect(1, data_dir=data_dir)] == [True]
    assert program.ask("0") == "done"
    assert crowd.connect(5, data_dir=data_dir)
    assert program.ask("1024") == "done"

    assert crowd.connect(5, data_dir=data_dir) == []
    program.communicate()
    assert program.returncode == 0


def test_a_job_with_more_tasks_than_descriptors_waits_for_room(cluster, gate):
    node = cluster.add("--cpu", "100", prefix=["sh", "-c", 'ulimit -n 128; exec "$@"', "sh"])
    with node.connect() as client:
        name = submit(client.jobs, gate.command(), completions=120, concurrency=120, resources={"cpu": 0.1})
        gate.await_runs(16)
        eventually(lambda: "descriptors" in node.check("tasks").detail)
        gate.open()

        assert client.jobs.wait(name, TIMEOUT).completed == 120
    assert sorted(slot for slot, _, _ in gate.runs()) == list(range(120))
