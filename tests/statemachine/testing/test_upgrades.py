"""An app is upgraded one replica at a time."""

from types import SimpleNamespace

import pytest

import statemachine as sm

pytestmark = pytest.mark.filterwarnings("ignore:.*set order was not checked")


def release(number):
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

    newer = app.command(name="deposit", version=2)(deposit_in) if number == 2 else None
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
        with pytest.raises(sm.Conflict, match=r"does not have the command bank\.deposit@2"):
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

    with pytest.raises(sm.Conflict, match=f"manager {name} does not have"):
        cluster.leader.call(new.deposit_in, "ada", 1, "CHF")

    cluster.leader.nodes.remove(name)
    cluster.leader.call(new.deposit_in, "ada", 1, "CHF")


def test_other_parameters_under_the_same_version_are_refused(local_cluster, old):
    careless = sm.App("bank")
    careless.tables = old.app.tables

    @careless.command
    def deposit(tx: sm.Transaction, name: str, amount: int, note: str = "") -> int:
        return 0

    cluster = local_cluster(old.app)
    cluster.restart(cluster.followers[0], careless)

    with pytest.raises(sm.Conflict, match=r"bank\.deposit@1\(name, amount\)"):
        cluster.leader.call(old.deposit, "ada", 1)


def test_a_replica_that_lacks_a_command_in_its_log_stops_and_names_it(local_cluster, old, new):
    cluster = local_cluster(new.app)
    cluster.leader.call(new.deposit_in, "ada", 1, "CHF")
    downgraded = cluster.followers[0]

    cluster.restart(downgraded, old.app)

    with pytest.raises(sm.Halted, match=r"bank\.deposit@2"), downgraded.read(stale=True):
        pass
    assert cluster.leader.call(new.deposit, "ada", 1) == 2
    cluster.restart(downgraded, new.app)
    assert downgraded.check().consistent
