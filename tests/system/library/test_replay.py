"""A command that was edited with no new version never changes what was acknowledged."""

import shutil

import pytest

import statemachine as sm
from statemachine.replica.consensus import consistency
from tests.errors import raises_code
from tests.system.harness import eventually
from tests.system.library.rigs import at_once

SOURCE = """
import statemachine as sm

app = sm.App("till")

class Account(sm.Record):
    balance: int = 0

accounts = app.table("accounts", Account)

@app.command
def deposit(tx: sm.Transaction, amount: int) -> int:
    tx.put(accounts, "ada", Account(balance(tx) + {factor} * amount))
    return balance(tx)

@app.query
def balance(view: sm.View) -> int:
    return (view.get(accounts, "ada") or Account()).balance
"""


def till(factor):
    code = {"__name__": __name__}
    exec(SOURCE.format(factor=factor), code)
    return code["app"], code["deposit"], code["balance"]


APP, DEPOSIT, BALANCE = till(1)
EDITED, _, _ = till(100)


def stored(directory):
    return {path.name: path.read_bytes() for path in (directory / "raft").iterdir()}


def test_replicas_refuse_to_open_with_an_edited_command_until_it_is_put_back(replicas):
    three = replicas.three(APP)
    assert three[0].call(DEPOSIT, 5) == 5
    assert [replica.query(BALANCE) for replica in three] == [5, 5, 5]
    at_once(sm.Replica.close, three)

    for name in "abc":
        before = stored(replicas.root / name)
        with raises_code("replay_mismatch", "till.deposit@1"):
            replicas.open(name, EDITED)
        assert stored(replicas.root / name) == before

    assert [replica.query(BALANCE) for replica in at_once(lambda name: replicas.open(name, APP), "abc")] == [5, 5, 5]


async def test_a_result_is_acknowledged_only_once_a_replay_can_be_checked_against_it(tmp_path):
    async with sm.AsyncReplica.bootstrap(tmp_path / "node", APP, listen="127.0.0.1:0") as replica:
        await replica.call(DEPOSIT, 5)
        shutil.copytree(tmp_path / "node", tmp_path / "crashed", ignore=shutil.ignore_patterns("*.sock"))

    with raises_code("replay_mismatch", "till.deposit@1"):
        await sm.AsyncReplica.open(tmp_path / "crashed", EDITED)


@pytest.mark.thorough
def test_a_replica_that_diverged_under_an_edit_reopens_once_that_is_undone(replicas, monkeypatch):
    monkeypatch.setattr(consistency, "INTERVAL", 0.1)
    first, _, third = replicas.three(APP)
    third.close()
    third = replicas.open("c", EDITED)

    def has_halted():
        try:
            third.query(BALANCE)
        except sm.Halted:
            return True

    first.call(DEPOSIT, 5)
    eventually(has_halted)
    third.close()

    with raises_code("replay_mismatch", "till.deposit@1"):
        replicas.open("c", EDITED)
    assert replicas.open("c", APP).query(BALANCE) == 5
    assert eventually(lambda: first.check().consistent)


@pytest.mark.thorough
def test_a_killed_daemon_refuses_an_edited_command_and_recovers_with_it_only_when_told_to(cluster, tmp_path):
    (tmp_path / "till.py").write_text(SOURCE.format(factor=1))
    node = cluster.node()
    node.env["PYTHONPATH"] = str(tmp_path)
    node.bootstrap("--app", "till:app")
    with node.connect() as client:
        client.call(DEPOSIT, 5)
    node.kill()
    (tmp_path / "till.py").write_text(SOURCE.format(factor=100))

    assert "till.deposit@1" in node.run("start", code=1).stderr
    assert "till.deposit@1" in node.run("recover", "--hold", "0", code=1).stderr

    node.run("recover", "--hold", "0", "--accept-new-results")
    node.start()
    with node.connect() as client:
        assert client.query(BALANCE) == 500
