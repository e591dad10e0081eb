"""Several worker processes open one replica with the same line of code, and any client watches its tables."""

import contextlib

import pytest

import statemachine as sm
from tests.errors import raises_code
from tests.statemachine.kernel.bank import Account, accounts, app, deposit
from tests.system.harness import eventually
from tests.system.library.rigs import Program, add_user, new_peers


@pytest.fixture
def listen():
    return new_peers(1)[0]


@pytest.fixture
def workers(cluster, listen):
    """Starts some workers at once, and returns the holder and then the others."""
    with contextlib.ExitStack() as stack:

        def start(count):
            started = [
                stack.enter_context(Program(cluster, "worker", cluster.root / "a", listen)) for _ in range(count)
            ]
            assert [worker.hear() for worker in started] == ["open"] * count
            return sorted(started, key=lambda worker: worker.ask("holds") == "False")

        yield start


@pytest.mark.parametrize("ending", ["killed", "closed"])
@pytest.mark.thorough
def test_one_worker_holds_the_replica_and_another_takes_over(workers, ending):
    holder, *others = everyone = workers(3)
    assert [worker.ask("holds") for worker in everyone] == ["True", "False", "False"]
    assert [worker.ask("deposit") for worker in everyone] == ["1", "2", "3"]
    assert [worker.ask("name") for worker in everyone] == ["a"] * 3
    assert [worker.ask("watch") for worker in others] == ["1", "1"]
    assert others[0].ask("read") == "replica_elsewhere"

    holder.kill() if ending == "killed" else holder.stdin.close()
    holder.wait()

    assert [worker.ask("deposit") for worker in others] == ["4", "5"]
    assert sorted(worker.ask("holds") for worker in others) == ["False", "True"]
    for worker in others:
        assert [worker.ask("watch") for _ in range(4)] == ["2", "3", "4", "5"]


@pytest.mark.thorough
def test_a_worker_keeps_its_lock_when_it_takes_over(workers, cluster):
    holder, other = workers(2)
    assert other.ask("lock") == "locked"

    holder.kill()
    eventually(lambda: other.ask("holds") == "True")

    with sm.connect(cluster.root / "a") as client, pytest.raises(sm.Timeout), client.lock("it", timeout=5):
        pass


@pytest.mark.thorough
def test_another_service_is_refused_the_directory(workers, cluster, listen):
    workers(1)

    for other_app, other_address in (sm.App("other"), listen), (app, new_peers(1)[0]):
        with raises_code("directory_in_use", "`listen`"):
            sm.Replica.bootstrap(cluster.root / "a", other_app, listen=other_address)


def test_a_remote_user_watches_a_table_only_with_its_role(replicas, tmp_path):
    shop = sm.App("shop")
    private, public = shop.table("private", Account), shop.table("public", Account, role="reader")

    @shop.command
    def stock(tx: sm.Transaction, count: int) -> None:
        for table in private, public:
            tx.put(table, "pens", Account(count))

    node = replicas.bootstrap(app=shop)
    node.call(stock, 1)
    (name, writer), (_, admin) = (add_user(node, role, tmp_path) for role in ("writer", "admin"))

    with sm.connect(credentials=admin) as client:
        assert next(client.watch(private)).record == Account(1)
    with sm.connect(credentials=writer) as client:
        with raises_code("denied", "admin"):
            next(client.watch(private))
        changes = client.watch(public)
        assert next(changes).record == Account(1)

        node.users.remove(name)
        node.call(stock, 2)
        with pytest.raises(sm.Denied):
            next(changes)


@pytest.mark.thorough
def test_a_remote_watch_goes_on_through_another_manager(replicas, tmp_path):
    first, *others = replicas.three()
    _, admin = add_user(first, "admin", tmp_path)
    first.call(deposit, "ada")
    with sm.connect(credentials=admin) as client:
        changes = client.watch(accounts)
        assert next(changes).record == Account(1)

        for balance, (name, replica) in enumerate(zip("abc", [first, *others], strict=True), 2):
            replica.close()
            client.call(deposit, "ada")
            assert next(changes).record == Account(balance)
            replicas.open(name)
