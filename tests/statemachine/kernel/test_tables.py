from datetime import UTC, datetime
from itertools import islice
from typing import Any
from unittest import mock
from uuid import UUID

import pytest
from hypothesis import given, strategies as st
from msgspec import ValidationError

from statemachine import App, Invalid, Record, TooLarge, Transaction
from statemachine.kernel import views
from statemachine.kernel.app import combine
from statemachine.kernel.state import State
from statemachine.kernel.tables import MAX_ROW
from tests.errors import raises_code
from tests.statemachine.kernel.bank import Account
from tests.statemachine.kernel.bench import NOW, Bench


class Book(Record):
    author: str
    year: int | None = 2000


class Reprint(Book):
    year: int | None = 2020


class Box(Record):
    books: tuple[Book, ...] = ()


app = App("library")
books = app.table("books", Book)
by_author = books.index("author", lambda book: (book.author, book.year) if book.author else None)
boxes = app.table("boxes", Box)
loans = app.table("loans", Book)
shelves = app.table("shelves", Book, key=datetime)
by_year = shelves.index("year", lambda book: book.year)


def library(**rows):
    bench = Bench(app)
    tx = Transaction(bench.state, NOW)
    for key, book in rows.items():
        tx.put(books, key, book)
    return tx, bench.state


def keys(rows):
    return [key for key, _ in rows]


def test_rows_come_in_key_order_from_any_start():
    tx, _ = library(c=Book("x"), a=Book("x"), d=Book("x"))

    assert keys(tx.items(books)) == ["a", "c", "d"]
    assert keys(tx.items(books, "b")) == keys(tx.items(books, "c")) == ["c", "d"]


def test_an_index_finds_rows_by_a_prefix_of_its_value():
    tx, _ = library(a=Book("eco", 1988), b=Book("eco", 1980), c=Book("ecob", 1), d=Book("dahl", 1), anonymous=Book(""))

    assert keys(tx.find(by_author)) == ["d", "b", "a", "c"]
    assert keys(tx.find(by_author, "eco")) == ["b", "a"]
    assert keys(tx.find(by_author, "eco", start=(1981,))) == ["a"]


def test_an_index_follows_changes_and_deletions():
    tx, _ = library(a=Book("eco"), b=Book("eco"))

    tx.put(books, "a", Book("dahl"))
    tx.delete(books, "b")

    assert list(tx.find(by_author)) == [("a", Book("dahl"))]


def test_rows_may_be_deleted_while_they_are_walked():
    tx, state = library(**{f"book-{number}": Book("eco") for number in range(200)})

    deleted = [tx.delete(books, key) for key, _ in tx.find(by_author, "eco")]

    assert (len(deleted), state.size, state.digest) == (200, 0, library()[1].digest)


def test_a_row_that_is_moved_ahead_while_its_index_is_walked_is_not_met_again():
    tx, _ = library(**{f"{number:03}": Book("eco", number) for number in range(100)})

    for key, book in islice(tx.find(by_author), 1000):
        tx.put(books, key, Book("eco", book.year + 10))

    assert [book.year for book in tx.values(books)] == list(range(10, 110))


@pytest.mark.parametrize("by_index", [False, True])
@given(st.integers(1, 6), st.lists(st.lists(st.tuples(st.integers(0, 19), st.none() | st.integers(0, 2)), max_size=4)))
def test_a_walk_meets_the_rows_that_have_stayed_in_place_whatever_its_page_size(by_index, size, rounds):
    def place(book):
        return book.year if by_index else 0

    rows = {f"{number:02}": Book("eco", number % 3) for number in range(0, 20, 2)}
    tx, _ = library(**rows)
    ahead, writes = sorted(rows, key=lambda key: (place(rows[key]), key)), iter(rounds)

    with mock.patch.multiple(views, _FIRST_PAGE=size, _PAGE=size):
        for row in tx.find(by_author) if by_index else tx.items(books):
            assert row == (key := ahead.pop(0), rows[key])
            for number, year in next(writes, ()):
                key, book = f"{number:02}", None if year is None else Book("eco", year)
                if key in ahead and (book is None or place(book) != place(rows[key])):
                    ahead.remove(key)
                rows[key] = book
                tx.put(books, key, book) if book else tx.delete(books, key)

    assert ahead == []


@pytest.mark.parametrize("box", [Box((Book("a"), Reprint("b"))), Box([Reprint("b")])])
def test_a_record_that_would_be_stored_as_another_class_is_refused(box):
    with pytest.raises(Invalid, match="Reprint"):
        library()[0].put(boxes, "a", box)


@pytest.mark.parametrize("annotation", [Book, list[Book], dict[str, Book], Any])
def test_a_record_that_would_reach_a_command_as_another_class_is_refused(annotation):
    @App("shop").command
    def sell(tx: Transaction, what: annotation) -> None:
        pass

    book = Reprint("eco")
    with pytest.raises(Invalid, match="Reprint"):
        sell.pack({list[Book]: [book], dict[str, Book]: {"a": book}}.get(annotation, book))


@pytest.mark.parametrize(
    ("key", "record", "error"),
    [
        ("b", Account(), Invalid),
        ("b", Book(1), ValidationError),
        (1, Book("eco"), ValidationError),
        (UUID(int=1), Book("eco"), Invalid),
        ("b", Book("x" * MAX_ROW), TooLarge),
        ("b", Book("eco", None), TypeError),
    ],
    ids=[
        "other record",
        "field's type",
        "key's type",
        "key that `get` would not find",
        "too large",
        "index cannot order it",
    ],
)
def test_a_row_that_does_not_fit_its_table_changes_nothing(key, record, error):
    tx, state = library(a=Book("eco"))
    before = state.digest

    with pytest.raises(error):
        tx.put(books, key, record)

    assert (state.digest, keys(tx.items(books)), keys(tx.find(by_author))) == (before, ["a"], ["a"])


def test_a_key_that_cannot_be_ordered_leaves_nothing_in_an_index():
    tx, state = library()
    tx.put(shelves, aware := datetime(2026, 1, 1, tzinfo=UTC), Book("eco", 1980))

    with pytest.raises(TypeError):
        tx.put(shelves, aware.replace(tzinfo=None), Book("eco", 1988))

    assert list(state.orders[by_year]) == [(1980, aware)]


def test_nan_is_refused_as_a_key_because_it_has_no_place_in_the_order():
    readings = App("lab").table("readings", Book, key=tuple[str, float])

    with pytest.raises(Invalid, match="NaN"):
        Transaction(State([readings]), 0).put(readings, ("a", float("nan")), Book("eco"))


def test_a_list_passed_for_a_tuple_is_stored_as_a_tuple():
    tx, _ = library()

    tx.put(boxes, "a", Box([Book("eco")]))

    assert tx.get(boxes, "a") == Box((Book("eco"),))


@given(st.permutations(range(6)))
def test_the_digest_does_not_depend_on_how_the_state_came_about(order):
    _, direct = library(**{str(number): Book("eco", number) for number in range(6)})
    tx, roundabout = library(scratch=Book("gone"), **{str(number): Book("draft") for number in order})

    for number in order:
        tx.put(books, str(number), Book("eco", number))
    tx.delete(books, "scratch")

    assert (roundabout.digest, roundabout.size) == (direct.digest, direct.size)


def test_the_digest_covers_table_key_record_clock_counter_and_quota():
    digests = set()
    for table, key, author in [(books, "a", "x"), (loans, "a", "x"), (books, "b", "x"), (books, "a", "y")]:
        tx, state = library()
        tx.put(table, key, Book(author))
        digests.add(state.digest)
    for field in ("clock", "counter", "quota"):
        setattr(state, field, 1)
        digests.add(state.digest)

    assert len(digests) == 7


def test_a_name_is_declared_once():
    with raises_code("declared_twice", "library.books"):
        app.table("books", Book)
    with raises_code("declared_twice", "author"):
        books.index("author", lambda book: book.author)
    with raises_code("declared_twice"):
        combine([app, app])


def test_a_bad_key_is_rejected_without_pythons_words_which_would_enter_the_state():
    tx, _ = library(a=Book("eco"))

    with raises_code("invalid", "library.books"):
        tx.get(books, [])
    with raises_code("invalid", "library.books"):
        next(tx.items(books, 1))
