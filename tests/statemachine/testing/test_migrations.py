"""A table changes its record from one version of an app to the next, and an old command is deleted."""

import enum
import random
from types import SimpleNamespace

import msgspec
import pytest

import statemachine as sm
from statemachine.model.apps import migrations
from statemachine.testing import LocalCluster
from tests.errors import raises_code

pytestmark = pytest.mark.filterwarnings("ignore:.*set order was not checked")


class First(sm.Record):
    who: str
    cents: int = 0


class Renamed(sm.Record):
    holder: str
    cents: int = 0


class InEuros(sm.Record):
    holder: str
    euros: int = 0


def rename(row):
    return {"holder": row["who"], "cents": row["cents"]}


def to_euros(row):
    return {"holder": row["holder"], "euros": row["cents"] // 100}


def to_cents(row):
    return {"holder": row["holder"], "cents": row["euros"] * 100}


def release(record, make=None, *, with_release=True, **versions):
    """A box office whose table holds `record`s. `make` turns a name and a price in euros into one."""
    app = sm.App("box")
    seats = app.table("seats", record, **versions)
    make = make or (lambda name, euros: record(name, euros * 100))

    @app.command
    def reserve(tx: sm.Transaction, names: list[str], who: str, euros: int = 1) -> None:
        for name in names:
            if tx.get(seats, name):
                raise sm.Rejected("taken")
            tx.put(seats, name, make(who, euros))

    def release(tx: sm.Transaction, name: str) -> None:
        tx.delete(seats, name)

    return SimpleNamespace(app=app, seats=seats, reserve=reserve, release=with_release and app.command(release))


def second(**options):
    return release(Renamed, **{"version": 2, "upgrade": {1: rename}} | options)


def third(**options):
    return release(InEuros, InEuros, **{"version": 3, "upgrade": {1: rename, 2: to_euros}} | options)


def rows(replica, table):
    with replica.read() as view:
        return dict(view.items(table))


def table_info(replica):
    (table,) = replica.apps.tables()
    return table.version, table.storage_version, table.rows, table.unmigrated


@pytest.fixture
def old():
    return release(First)


@pytest.fixture
def cluster(local_cluster, old):
    cluster = local_cluster(old.app)
    cluster.leader.call(old.reserve, ["a1", "a2"], "ada")
    return cluster


def test_a_field_is_renamed_while_commands_go_on(cluster):
    new, written = second(), {"a1": Renamed("ada", 100)}

    def work(replica):
        replica.call(new.reserve, [replica.name], "grace", 2)
        replica.call(new.release, "a2")
        with pytest.raises(sm.Rejected):
            replica.call(new.reserve, ["rolled back", "a1"], "eve")
        written[replica.name] = Renamed("grace", 200)
        assert rows(replica, new.seats) == written
        assert replica.check().consistent

    cluster.upgrade(new.app, work)

    for replica in cluster.replicas:
        assert rows(replica, new.seats) == written
        assert table_info(replica) == (2, 2, 4, 0)
    assert cluster.leader.check().consistent


def test_nothing_is_migrated_until_every_manager_has_the_new_code(cluster, old):
    new, (*upgraded, last) = second(), cluster.replicas
    for replica in upgraded:
        cluster.restart(replica, new.app)
    upgraded[0].call(new.reserve, ["b1"], "grace")
    cluster.advance(60)

    assert table_info(upgraded[0]) == (2, 1, 3, 3)
    assert rows(last, old.seats)["b1"] == First("grace", 100)

    cluster.restart(last, new.app)
    cluster.advance(5)
    assert table_info(last) == (2, 2, 3, 0)


def test_a_manager_can_go_back_until_the_last_one_is_upgraded(cluster, old):
    new, replica = second(), cluster.followers[0]
    cluster.restart(replica, new.app)
    replica.call(new.reserve, ["b1"], "grace")
    replica.compact()

    cluster.restart(replica, old.app)

    assert rows(replica, old.seats) == {"a1": First("ada", 100), "a2": First("ada", 100), "b1": First("grace", 100)}
    assert replica.check().consistent


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_replica_has_the_same_state_from_the_log_and_from_a_snapshot(cluster, from_snapshot):
    new = second()
    for replica in cluster.replicas:
        if from_snapshot:
            replica.compact()
        cluster.restart(replica, new.app)
        replica.call(new.reserve, [replica.name], "grace")
    cluster.advance(5)
    if from_snapshot:
        cluster.leader.compact()

    for replica in cluster.replicas:
        cluster.restart(replica)
        assert replica.check().consistent
        assert rows(replica, new.seats)["a1"] == Renamed("ada", 100)
        assert table_info(replica) == (2, 2, 5, 0)


def test_rows_are_migrated_in_bounded_steps_that_outlast_a_leader(cluster, old, monkeypatch):
    monkeypatch.setattr(migrations, "_ROWS_AT_ONCE", 3)
    new, names = second(), [f"b{number}" for number in range(298)]
    cluster.leader.call(old.reserve, names, "grace")
    for replica in cluster.replicas:
        cluster.restart(replica, new.app)

    assert 0 < table_info(cluster.leader)[3] < 300
    cluster.leader.compact()  # The snapshots have rows of both versions.
    assert table_info(cluster.leader)[3] > 0
    cluster.restart(cluster.leader)
    cluster.advance(30)

    assert table_info(cluster.leader) == (2, 2, 300, 0)
    assert cluster.leader.check().consistent


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_failed_upgrade_changes_nothing(cluster, old, from_snapshot):
    def fails_for_one(row):
        return row["missing"] if row["who"] == "grace" else rename(row)

    cluster.leader.call(old.reserve, ["b1"], "grace")
    replica, before = cluster.followers[0], rows(cluster.leader, old.seats)
    if from_snapshot:
        replica.compact()

    cluster.restart(replica, second(upgrade={1: fails_for_one}).app)

    with raises_code("migration_failed", "box.seats", "'b1'", "missing"), replica.read(stale=True):
        pass
    cluster.restart(replica, old.app)
    assert rows(replica, old.seats) == before
    assert table_info(replica) == (1, 1, 3, 0)


def test_an_upgrade_that_computes_a_field_takes_a_downgrade(cluster):
    cluster.upgrade(second().app)
    new = third(downgrade={2: to_cents})

    cluster.upgrade(new.app, lambda replica: replica.call(new.reserve, [replica.name], "grace", 7))

    assert set(rows(cluster.leader, new.seats).values()) == {InEuros("ada", 1), InEuros("grace", 7)}
    for replica in cluster.replicas:
        cluster.restart(replica)
    assert cluster.leader.check().consistent


def test_a_missing_downgrade_is_found_at_open():
    before = second()
    with raises_code("migration_failed", "downgrade", "euros"), LocalCluster(before.app) as cluster:
        cluster.leader.call(before.reserve, ["b1"], "grace", 7)
        cluster.upgrade(third().app)


def test_a_version_can_be_skipped(cluster):
    new = third(downgrade={1: lambda row: {"who": row["holder"], "cents": row["cents"]}, 2: to_cents})

    cluster.upgrade(new.app, lambda replica: replica.call(new.reserve, [replica.name], "grace", 7))

    assert rows(cluster.leader, new.seats)["a1"] == InEuros("ada", 1)
    assert table_info(cluster.leader) == (3, 3, 5, 0)


def test_an_upgrade_function_can_be_deleted_after_a_compaction(cluster):
    cluster.upgrade(second().app)
    cluster.leader.compact()
    new = second(upgrade={})

    cluster.upgrade(new.app)

    assert rows(cluster.leader, new.seats)["a1"] == Renamed("ada", 100)


def test_the_earlier_code_is_refused_after_the_migration(cluster, old):
    cluster.upgrade(second().app)
    replica = cluster.followers[0]

    cluster.restart(replica, old.app)

    with raises_code("schema_mismatch", "box.seats", "version 2"), replica.read(stale=True):
        pass


class Dropped(sm.Record):
    who: str


class Retyped(sm.Record):
    who: str
    cents: str = ""


class OtherDefault(sm.Record):
    who: str
    cents: int = 5


class Required(sm.Record, kw_only=True):
    who: str
    cents: int = 0
    row: int


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize(
    ("record", "field"),
    [(Renamed, "who"), (Dropped, "cents"), (Retyped, "cents"), (OtherDefault, "cents"), (Required, "row")],
)
def test_a_change_with_no_migration_is_refused_at_open(cluster, old, record, field, from_snapshot):
    replica = cluster.followers[0]
    if from_snapshot:
        replica.compact()

    cluster.restart(replica, release(record).app)

    with raises_code("schema_mismatch", "box.seats", f"`{field}`", "version=2"), replica.read(stale=True):
        pass
    cluster.restart(replica, old.app)
    assert rows(replica, old.seats)["a1"] == First("ada", 100)


def test_fields_are_renamed_within_nested_records_and_enums(local_cluster):
    class Tier(enum.Enum):
        STALLS, BOX = "stalls", "box"

    class Person(sm.Record):
        name: str
        tier: Tier = Tier.STALLS

    class Guest(sm.Record):
        full_name: str
        tier: Tier = Tier.STALLS

    class Before(sm.Record):
        people: tuple[Person, ...]

    class After(sm.Record):
        people: tuple[Guest, ...]

    def renamed(old, new):
        return lambda row: {"people": [{new: each[old], "tier": each["tier"]} for each in row["people"]]}

    old = release(Before, lambda who, _: Before((Person(who), Person(who, Tier.BOX))))
    new = release(
        After,
        lambda who, _: After((Guest(who), Guest(who, Tier.BOX))),
        version=2,
        upgrade={1: renamed("name", "full_name")},
        downgrade={1: renamed("full_name", "name")},
    )
    cluster = local_cluster(old.app)
    cluster.leader.call(old.reserve, ["a1"], "ada")

    cluster.upgrade(new.app, lambda replica: replica.call(new.reserve, [replica.name], "grace"))

    assert rows(cluster.leader, new.seats)["a1"] == After((Guest("ada"), Guest("ada", Tier.BOX)))


@pytest.mark.parametrize(
    "options",
    [{"version": 0}, {"version": "2"}, {"upgrade": {1: rename}}, {"version": 2, "upgrade": {1: "rename"}}],
)
def test_bad_versions_are_refused_when_the_table_is_declared(options):
    with raises_code("invalid", "box.seats"):
        release(First, **options)


def test_a_command_can_be_deleted_once_no_log_holds_it(cluster, old):
    node, names = cluster.leader, sorted(replica.name for replica in cluster.replicas)
    node.call(old.release, "a2")
    cluster.advance(1)
    assert node.apps.commands() == [
        sm.CommandInfo("box.release", 1, [], 1, names),
        sm.CommandInfo("box.reserve", 1, [], 1, names),
    ]

    node.compact()

    assert node.apps.commands()[0] == sm.CommandInfo("box.release", 1, [], 0, [])
    new = release(First, with_release=False)
    cluster.upgrade(new.app, lambda replica: replica.call(new.reserve, [replica.name], "grace"))
    assert [command.name for command in node.apps.commands()] == ["box.reserve"]
    assert len(rows(node, new.seats)) == 4


def test_a_manager_that_is_down_still_needs_every_command(cluster):
    down = cluster.followers[0]
    name = down.name
    cluster.crash(down)

    with raises_code("unavailable", name):
        cluster.leader.compact()
    assert name in cluster.leader.apps.commands()[0].needed_by


def test_rows_are_listed_without_the_apps_code(cluster, old):
    names = [f"b{number:04}" for number in range(1001)]
    cluster.leader.call(old.reserve, names, "grace", 0)

    found = list(cluster.leader.apps.rows("seats"))

    assert [row.key for row in found] == ["a1", "a2", *names]
    assert found[-1].record == {"who": "grace", "cents": 0}
    with raises_code("not_found", "chairs"):
        next(cluster.leader.apps.rows("chairs"))


def test_a_sensitive_tables_rows_are_not_listed(local_cluster):
    with raises_code("invalid", "sensitive"):
        next(local_cluster(release(First, sensitive=True).app).leader.apps.rows("seats"))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough
def test_the_rows_are_right_through_random_writes_snapshots_upgrades_and_rollbacks(local_cluster, monkeypatch, seed):
    monkeypatch.setattr(migrations, "_ROWS_AT_ONCE", 1)
    chance, old, new = random.Random(seed), release(First), second()
    cluster = local_cluster(old.app, seed=seed)
    running, expected, has_migrated = dict.fromkeys(cluster.replicas, old), {}, False

    for step in range(60):
        replica, name = chance.choice(cluster.replicas), f"s{chance.randrange(12)}"
        match chance.choice(["write"] * 4 + ["compact", "restart", "restart"]):
            case "write" if expected.pop(name, None):
                replica.call(old.release, name)
            case "write":
                replica.call(old.reserve, [name], f"guest-{step}", euros := chance.randrange(2))
                expected[name] = f"guest-{step}", euros * 100
            case "compact":
                replica.compact()
            case "restart":
                running[replica] = new if has_migrated or chance.random() < step / 40 else old
                cluster.restart(replica, running[replica].app)
                has_migrated = has_migrated or old not in running.values()
        found = rows(replica, running[replica].seats)
        assert {name: msgspec.structs.astuple(seat) for name, seat in found.items()} == expected

    cluster.upgrade(new.app)
    assert cluster.leader.check().consistent
