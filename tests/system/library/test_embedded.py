"""Replicas inside the user's own process."""

import asyncio
import itertools
import time

import pytest
import uvloop

import statemachine as sm
from statemachine.runtime.concurrency import exact_clock
from tests.errors import raises_code
from tests.statemachine.kernel.bank import Account, accounts, app, balances, close, deposit, in_credit
from tests.system.harness import eventually
from tests.system.library.rigs import LOOPBACK, Program, at_once, new_peers


def test_a_write_on_any_replica_is_read_on_every_other_and_outlives_them_all(replicas):
    three = replicas.three()

    for total, (writer, reader) in enumerate(itertools.permutations(three, 2), 1):
        assert writer.call(deposit, "ada", 1) == total
        with reader.read() as view:
            assert view.get(accounts, "ada") == Account(total)
    with pytest.raises(sm.Rejected, match="insufficient funds"):
        three[1].call(deposit, "ada", -7)
    at_once(sm.Replica.close, three)

    assert sorted(at_once(lambda name: replicas.open(name).call(deposit, "ada", 1), "abc")) == [7, 8, 9]


@pytest.mark.parametrize("wrong", [sm.App("other"), None])
def test_a_replica_that_lacks_the_clusters_app_does_not_join_or_use_up_its_code(replicas, wrong):
    first = replicas.bootstrap()
    invite = first.invite()
    way_in = {"peer": invite.peer, "code": invite.code, "listen": LOOPBACK}

    with pytest.raises(sm.Conflict, match="the managers run the app 'bank'"):
        sm.Replica.join(replicas.root / "b", wrong, **way_in).close()

    assert len(first.nodes.list()) == 1
    with sm.Replica.join(replicas.root / "b", app, **way_in) as second:
        assert second.call(deposit, "ada", 5) == 5


def test_without_a_quorum_only_a_stale_read_is_answered(replicas):
    first = replicas.bootstrap()
    second = replicas.join(first, "b")
    first.call(deposit, "ada", 5)
    second.close()

    with first.read(stale=True) as view:
        assert balances(view) == {"ada": 5}
    with pytest.raises(sm.Unavailable), first.options(timeout=0.2).read():
        pass


def test_a_view_and_its_indexes_show_one_moment_to_the_callers_thread(replicas):
    node, names = replicas.bootstrap(), [f"n{number:03}" for number in range(100)]
    for rank, name in enumerate(names):
        node.call(deposit, name, 1000 - rank)

    with node.read() as view:
        rows = view.items(accounts)
        first = next(rows)
        node.call(close, names[-1])
        node.call(deposit, "zed", 1)

        assert [name for name, _ in (first, *rows)] == names
        assert [name for name, _ in view.find(in_credit)] == names[::-1]
    with pytest.raises(sm.Invalid, match="after its `with` block"):
        view.get(accounts, "zed")


def test_a_table_watch_gives_the_rows_then_each_change_and_ends_with_its_replica(replicas):
    node = replicas.bootstrap()
    node.call(deposit, "ada", 5)
    changes = node.watch(accounts)
    assert next(changes) == sm.RowChange("ada", Account(5))

    node.call(deposit, "bob", 1)
    node.call(close, "ada")

    assert [next(changes), next(changes)] == [sm.RowChange("bob", Account(1)), sm.RowChange("ada", None)]
    node.close()
    with pytest.raises(sm.Error, match="closed"):
        next(changes)


async def test_async_replicas_bootstrap_join_and_open_on_the_callers_loop(tmp_path):
    here, there = new_peers(2)
    async with sm.AsyncReplica.bootstrap(tmp_path / "a", app, listen=here) as first:
        invite = await first.invite()
        second = await sm.AsyncReplica.join(tmp_path / "b", app, peer=invite.peer, code=invite.code, listen=there)
        await second.call(deposit, "ada", 5)
        await second.close()

        async with sm.AsyncReplica.open(tmp_path / "b", app) as second, second.read() as view:
            assert balances(view) == {"ada": 5}
            assert await anext(second.watch(accounts)) == sm.RowChange("ada", Account(5))


async def test_replicas_and_a_client_work_on_the_callers_loop_however_it_starts_tasks(tmp_path, task_factory):
    asyncio.get_running_loop().set_task_factory(task_factory)
    async with asyncio.timeout(30), sm.AsyncReplica.bootstrap(tmp_path / "a", app, listen=LOOPBACK) as first:
        invite = await first.invite()
        async with (
            sm.AsyncReplica.join(tmp_path / "b", app, peer=invite.peer, code=invite.code, listen=LOOPBACK) as second,
            sm.connect_async(tmp_path / "b") as client,
            client.lock("held"),
        ):
            assert await asyncio.gather(*(second.call(deposit, "ada", 1) for _ in range(3))) == [1, 2, 3]
            await client.kv.put("key", b"value")
            assert (await client.kv.get("key")).value == b"value"


def test_raftctl_reports_on_a_replica_but_neither_stops_it_nor_gives_it_a_task(replicas, cluster):
    node, outside = replicas.bootstrap(), cluster.node(data_dir=replicas.root / "a")
    node.jobs.submit(sm.Job(name="homeless", command=["true"]))

    assert outside.json("status")["leader"] == "a"
    assert "inside another program" in outside.run("stop", code=1).stderr
    assert "embedded in another program" in eventually(lambda: node.jobs.inspect("homeless").reason)
    assert [task for task in node.jobs.tasks("homeless") if task.node] == []


def test_advice_about_a_replicas_directory_starts_no_daemon_in_it(replicas, cluster):
    with pytest.raises(sm.NotFound, match="`bootstrap`, `join` or `start`"):
        replicas.open()
    replicas.bootstrap().close()
    outside = cluster.node(data_dir=replicas.root / "a")

    for done in (outside.run("status", code=1), outside.run("kv", "ls", code=3)):
        assert "Start the program that embeds it" in done.stdout + done.stderr


@pytest.mark.thorough
def test_a_replica_outlives_the_main_thread_and_keeps_other_processes_out_of_its_directory(replicas, cluster):
    with Program(cluster, "main_thread_exits", replicas.root / "a") as program:
        assert program.ask(5) == "5"
        with raises_code("directory_in_use"):
            replicas.open()
        assert program.ask(2) == "7"

    assert program.returncode == 0


def test_a_replica_outlives_the_thread_that_opened_it(replicas):
    (node,) = at_once(replicas.bootstrap, ["a"])

    assert node.call(deposit, "ada", 5) == 5


def test_a_replica_that_lacks_a_command_in_its_log_stops_and_names_it(replicas):
    with replicas.bootstrap() as node:
        node.call(deposit, "ada", 5)
    older = sm.App("bank")
    older.table("accounts", Account)

    with pytest.raises(sm.Halted, match=r"bank\.deposit"):
        replicas.open(app=older)

    assert replicas.open().call(deposit, "ada", 1) == 6


@pytest.mark.parametrize("wrong", [{"data_dir": 5}, {"name": 5}, {"advertise": 5}, {"listen": 5}, {"quota": "1G"}])
def test_an_option_of_the_wrong_type_is_named(tmp_path, wrong):
    with pytest.raises(sm.Invalid, match=f"`{next(iter(wrong))}` takes"):
        sm.Replica.bootstrap(**{"data_dir": tmp_path / "a", "listen": LOOPBACK} | wrong)


def test_replicas_run_on_uvloop_whose_stale_clock_stamps_no_entry(tmp_path):
    async def story():
        async with sm.AsyncReplica.bootstrap(tmp_path / "a", app, listen=LOOPBACK) as first:
            invite = await first.invite()
            joining = sm.AsyncReplica.join(tmp_path / "b", app, peer=invite.peer, code=invite.code, listen=LOOPBACK)
            async with joining as second:
                assert await second.call(deposit, "ada", 5) == 5
        before = time.monotonic()
        time.sleep(0.002)  # The loop takes no turn.
        assert exact_clock()() > before

    uvloop.run(story())
