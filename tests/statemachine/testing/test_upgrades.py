"""An app is upgraded one replica at a time."""

from types import SimpleNamespace
from typing import Literal

import pytest

import statemachine as sm
from tests.errors import raises_code

pytestmark = pytest.mark.filterwarnings("ignore:.*set order was not checked")


def release(number, *, with_new_command=True):
    """The bank in its first or second release. The second has a new field, a new version and a new command."""
    app = sm.App("bank")

    class First(sm.Record):
        balance: int = 0

    class Second(First):
        currency: str = "EUR"

    account = First if number == 1 else Second
    accounts = app.table("accounts", account)

    @app.command
    def deposit(tx: sm.Transaction, name: str, amount: int) -> int:
        balance = (tx.get(accounts, name) or account()).balance + amount
        tx.put(accounts, name, account(balance))
        return balance

    def deposit_in(tx: sm.Transaction, name: str, amount: int, currency: str) -> None:
        tx.put(accounts, name, Second(deposit(tx, name, amount), currency))

    newer = app.command(name="deposit", version=2)(deposit_in) if number == 2 and with_new_command else None
    return SimpleNamespace(app=app, accounts=accounts, deposit=deposit, deposit_in=newer)


@pytest.fixture
def old():
    return release(1)


@pytest.fixture
def new():
    return release(2)


def test_a_new_command_is_refused_until_every_manager_has_it(local_cluster, old, new):
    cluster = local_cluster(old.app)

    for done, replica in enumerate(cluster.replicas):
        assert replica.call(old.deposit, "ada", 1) == done + 1
        with raises_code("upgrade_required", "bank.deposit@2"):
            replica.call(new.deposit_in, "ada", 100, "CHF")
        assert replica.check().consistent
        cluster.restart(replica, new.app)

    cluster.leader.call(new.deposit_in, "ada", 100, "CHF")
    for replica in cluster.replicas:
        with replica.read() as view:
            account = view.get(new.accounts, "ada")
            assert (account.balance, account.currency) == (103, "CHF")


def test_a_manager_that_is_down_with_old_code_still_holds_a_new_command_back(local_cluster, old, new):
    cluster = local_cluster(old.app)
    *upgraded, left_behind = cluster.replicas
    for replica in upgraded:
        cluster.restart(replica, new.app)
    name = left_behind.name
    cluster.crash(left_behind)

    with raises_code("upgrade_required", f"manager {name} "):
        cluster.leader.call(new.deposit_in, "ada", 1, "CHF")

    cluster.leader.nodes.remove(name)
    cluster.leader.call(new.deposit_in, "ada", 1, "CHF")


def saving(kind):
    """An app whose one command takes a `kind`."""
    app = sm.App("shop")

    def save(tx, item):
        pass

    save.__annotations__["item"] = kind
    return app, app.command(save)


class Plain(sm.Record):
    count: int


class Noted(Plain):
    note: str = ""


@pytest.mark.parametrize(
    ("before", "after", "allowed", "refused"),
    [
        (Plain, Noted, [Noted(1)], Noted(1, "hi")),
        (list[Plain], list[Noted], [[], [Noted(1)]], [Noted(1), Noted(2, "hi")]),
        (int, float, [], 1.5),
        (Literal["a"], Literal["a", "b"], [], "b"),
    ],
)
def test_arguments_that_an_old_manager_could_not_decode_are_refused(local_cluster, before, after, allowed, refused):
    cluster, (upgraded, save) = local_cluster(saving(before)[0]), saving(after)
    first, *rest = cluster.replicas
    cluster.restart(first, upgraded)
    first.transfer_leadership(first.name)

    for item in allowed:
        first.call(save, item)
    with raises_code("upgrade_required", "shop.save@1", "parameters"):
        first.call(save, refused)

    assert first.check().consistent
    for replica in rest:
        cluster.restart(replica, upgraded)
    first.call(save, refused)


def test_a_replica_that_lacks_a_command_in_its_log_stops_and_names_it(local_cluster, new):
    cluster = local_cluster(new.app)
    cluster.leader.call(new.deposit_in, "ada", 1, "CHF")
    downgraded = cluster.followers[0]

    cluster.restart(downgraded, release(2, with_new_command=False).app)

    with pytest.raises(sm.Halted, match=r"bank\.deposit@2"), downgraded.read(stale=True):
        pass
    assert cluster.leader.call(new.deposit, "ada", 1) == 2
    cluster.restart(downgraded, new.app)
    assert downgraded.check().consistent
