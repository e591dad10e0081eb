from itertools import islice

from hypothesis import given, settings, strategies as st

from statemachine.kernel.views import FrozenView
from tests.statemachine.kernel import bank
from tests.statemachine.kernel.bank import Account, accounts, deposit, in_credit
from tests.statemachine.kernel.bench import Bench

NAMES = [f"{number:03}" for number in range(300)]

# A write covers a run of keys, so that whole pages of a walk appear and vanish. A balance of None deletes.
WRITES = st.lists(st.tuples(st.integers(0, 299), st.integers(1, 150), st.none() | st.integers(0, 3)), max_size=3)


def write(state, model, writes):
    for start, count, balance in writes:
        for name in NAMES[start : start + count]:
            model[name] = None if balance is None else Account(balance)
            state.write(accounts, name, model[name])


class Reader:
    """Walks a point-in-time view by key and by index, a few rows at a time."""

    def __init__(self, state, model):
        self._view, self._model = FrozenView(state), dict(model)
        self._walks = [(self._view.items(accounts), []), (self._view.find(in_credit), [])]

    def read(self, count):
        for walk, seen in self._walks:
            seen += islice(walk, count)

    def finish_and_check(self):
        self.read(None)
        by_key = sorted((name, account) for name, account in self._model.items() if account)
        by_balance = sorted((row for row in by_key if row[1].balance), key=lambda row: row[1].balance)
        assert [seen for _, seen in self._walks] == [by_key, by_balance]
        assert [self._view.get(accounts, name) for name in NAMES] == [self._model.get(name) for name in NAMES]
        self._view.close()


@settings(max_examples=60)
@given(st.lists(st.tuples(WRITES, st.integers(0, 100)), min_size=2, max_size=4))
def test_each_view_shows_its_own_moment_whatever_is_written_while_it_is_read(rounds):
    state, model, readers = Bench(bank.app).state, {}, []
    write(state, model, [(50, 200, 1)])

    for writes, count in rounds:
        readers.append(Reader(state, model))
        for reader in readers:
            reader.read(count)
        write(state, model, writes)

    for reader in readers:
        reader.finish_and_check()


def test_a_view_keeps_its_clock(bench):
    view = FrozenView(bench.state)

    bench.pass_time(1)

    assert (view.clock, bench.view.clock) == (0, 1_000_000)


def test_a_closed_view_costs_writes_nothing(bench):
    FrozenView(bench.state).close()

    bench.call(deposit, "ada")

    assert bench.state.undo_logs == []
