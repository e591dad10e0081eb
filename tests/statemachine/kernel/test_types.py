"""Whatever types a table is allowed to have, its rows are found again, and its state comes back from a snapshot."""

import contextlib
import datetime
import enum
from decimal import Decimal
from typing import AnyStr, Generic
from uuid import UUID

import msgspec
import pytest
from hypothesis import example, given, settings, strategies as st

from statemachine import App, CommandFailed, Invalid, Record, Rejected, TooLarge, Transaction, View
from statemachine.kernel.snapshots import Dump
from tests.errors import raises_code
from tests.statemachine.kernel.bench import Bench, record_with


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


class Plain(enum.Enum):
    ONE, TWO = 1, 2


class Point(Record, order=True):
    x: float = 1.0


class Unordered(Record):
    x: int


class Chain(Record):
    before: "Chain | None"


NOON = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.UTC)
SAMPLES = {
    str: ["", "a"],
    bytes: [b"", b"a"],
    float: [0.0, -0.0, 1, 1.0, float("inf")],
    int | float: [1, 1.0, 0, -0.0],
    bool | int: [True, 1, 0, 2],
    Decimal: [Decimal("1.5"), Decimal("1.50"), Decimal("-0"), Decimal(0)],
    UUID: [UUID(int=1), UUID(int=2)],
    Colour: [Colour.RED, "red", Colour.BLUE],
    datetime.datetime: [NOON, NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2))), NOON.replace(day=2)],
    datetime.time: [datetime.time(12, tzinfo=datetime.UTC), datetime.time.fromisoformat("14:00+02:00")],
    datetime.timedelta: [datetime.timedelta(0), datetime.timedelta(days=-1, microseconds=1)],
    tuple[float, Decimal]: [(0.0, Decimal(1)), (-0.0, Decimal("1.0")), (2, Decimal(1))],
    Point: [Point(0.0), Point(-0.0), Point(), Point(1)],
}
"""Some of each are equal, and encode differently."""

# Each write has a key, and a value or None for a deletion, by their places among the samples.
WRITES = st.lists(st.tuples(st.integers(0, 59), st.none() | st.integers(0, 59)), max_size=3)


@pytest.mark.parametrize("kind", SAMPLES, ids=str)
@settings(max_examples=40)
@given(st.lists(st.tuples(WRITES, st.booleans()), max_size=5))
@example([([(0, 0)], False), ([(0, None), (1, 0)], False)])
def test_rows_are_found_again_and_come_back_from_a_dump_of_any_moment(kind, commands):
    samples, app = SAMPLES[kind] * 30, App("app")
    thing = record_with(("one", kind), ("some", frozenset[kind]))
    things = app.table("things", thing, key=kind)
    by_one = things.index("one", lambda record: record.one)

    @app.command
    def write(tx: Transaction, writes: list[tuple[int, int | None]], is_refused: bool) -> None:
        for key, value in writes:
            if value is None:
                tx.delete(things, samples[key])
            else:
                tx.put(things, samples[key], thing(samples[value], frozenset(samples[: value + 1])))
        if is_refused:
            raise Rejected("no")

    bench, model, moments = Bench(app), {}, []
    for writes, is_refused in commands:
        with contextlib.suppress(Rejected):
            bench.call(write, writes, is_refused)
            model |= {samples[key]: None if value is None else samples[value] for key, value in writes}
        moments.append((Dump(bench.state), bench.state.digest, {k: v for k, v in model.items() if v is not None}))

    for dump, digest, expected in moments:
        loaded = bench.load(dump)
        assert loaded.digest == digest
        assert {key: record.one for key, record in View(loaded).items(things)} == expected
        assert len(list(View(loaded).find(by_one))) == len(expected)


@pytest.mark.parametrize("kind", [Plain, Unordered, frozenset[str], tuple[int, frozenset[str]], tuple[str, int | None]])
def test_what_has_no_order_is_neither_a_key_nor_a_member_of_a_set(kind):
    with raises_code("unordered_type"):
        App("app").table("things", Unordered, key=kind)
    with raises_code("unordered_type", "Thing.some"):
        App("app").table("things", record_with(("some", frozenset[kind])))


@pytest.mark.parametrize(
    ("default", "options"),
    [(msgspec.field(default_factory=int), {}), (0, {"omit_defaults": False}), (0, {"array_like": True})],
)
def test_a_default_that_would_be_stored_is_refused_since_adding_one_would_change_old_rows(default, options):
    inner = msgspec.defstruct("Inner", [("count", int, default)], bases=(Record,), **options)

    with raises_code("stored_default", "Thing.inner.count"):
        App("app").table("things", record_with(("inner", inner)))


def test_a_generic_record_is_refused_by_name():
    class Box(Record, Generic[AnyStr]):
        content: AnyStr

    with raises_code("generic_record", "Thing.box"):
        App("app").table("things", record_with(("box", Box[str])))


def table_of(record):
    things = (app := App("app")).table("things", record)
    return things, Transaction(Bench(app).state, 0)


def test_a_value_that_is_converted_is_stored_as_a_snapshot_would_bring_it_back():
    thing = record_with(("at", datetime.datetime))
    things, tx = table_of(thing)

    tx.put(things, "key", thing("2026-01-01T14:00:00+02:00"))

    assert tx.get(things, "key").at.hour == 12


def test_a_record_that_changes_whenever_it_is_decoded_is_refused():
    class Growing(Record):
        name: str

        def __post_init__(self):
            msgspec.structs.force_setattr(self, "name", f"/{self.name}")

    things, tx = table_of(Growing)

    with pytest.raises(Invalid, match="each time that it is decoded"):
        tx.put(things, "key", Growing("a"))


def test_a_record_that_holds_its_own_history_meets_a_limit_long_before_the_stacks():
    things, tx = table_of(Chain)

    with pytest.raises(TooLarge, match="64 levels"):
        for _ in range(5000):
            tx.put(things, "key", Chain(tx.get(things, "key")))


@pytest.mark.parametrize("key", ["old", "new"])
@pytest.mark.parametrize(
    ("kind", "value", "indexed"),
    [
        (frozenset[datetime.datetime], {NOON, NOON.replace(tzinfo=None)}, None),
        (frozenset[float], {1.0, float("nan")}, None),
        (frozenset[str], {"a"}, lambda thing: thing.some or None),
        (frozenset[str], {"a"}, lambda thing: (1, list(thing.some)) if thing.some else None),
        (frozenset[str], {"a"}, lambda thing: map(str.lower, thing.some) if thing.some else None),
    ],
    ids=["members do not compare", "NaN in a set", "a set in an index", "a list in an index", "an iterator in one"],
)
def test_a_row_that_cannot_be_put_in_order_changes_nothing(key, kind, value, indexed):
    app, thing = App("app"), record_with(("some", kind))
    things = app.table("things", thing)
    things.index("some", indexed or (lambda thing: len(thing.some)))

    @app.command
    def write(tx: Transaction, key: str, is_empty: bool) -> None:
        tx.put(things, key, thing(frozenset(() if is_empty else value)))

    bench = Bench(app)
    bench.call(write, "old", True)
    before = bench.state.digest, [list(order) for order in bench.state.orders.values()]

    with pytest.raises((CommandFailed, Invalid)):
        bench.call(write, key, False)

    assert (bench.state.digest, [list(order) for order in bench.state.orders.values()]) == before
