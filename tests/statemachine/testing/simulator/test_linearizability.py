import random
from dataclasses import replace
from itertools import permutations

import pytest
from hypothesis import given, settings, strategies as st

from statemachine.testing.simulator.linearizability import Operation, Violation, find_violation

UNKNOWN = None


def write(value, start, end, key="key"):
    return Operation(key, "write", value, start, end)


def read(value, start, end, key="key"):
    return Operation(key, "read", value, start, end)


def swap(expected, value, start, end, succeeded=True):
    return Operation("key", "swap", value, start, end, expected, succeeded)


BAD = {
    "stale read": [write(1, 0, 1), write(2, 2, 3), read(1, 4, 5)],
    "lost write": [write(1, 0, 1), read(None, 2, 3)],
    "lost delete": [write(1, 0, 1), write(None, 2, 3), read(1, 4, 5)],
    "value from nowhere": [write(1, 0, 1), read(7, 2, 3)],
    "read from the future": [write(1, 2, 3), read(1, 0, 1)],
    "unknown write read before it began": [write(1, 2, UNKNOWN), read(1, 0, 1)],
    "reads go back during one slow write": [write(1, 0, 9), read(1, 1, 2), read(None, 3, 4)],
    "unknown write appears and disappears": [write(1, 0, UNKNOWN), read(1, 1, 2), read(None, 3, 4)],
    "unknown write applied twice": [write(1, 0, UNKNOWN), read(1, 1, 2), write(2, 3, 4), read(1, 5, 6)],
    "readers disagree on the order": [write(1, 0, 3), write(2, 0, 3), read(1, 4, 5), read(2, 6, 7)],
    "double swap": [swap(None, 1, 0, 2), swap(None, 2, 0, 3)],
    "swap fails for no reason": [write(1, 0, 1), swap(1, 2, 2, 3, succeeded=False)],
    "failed swap takes effect": [swap(5, 1, 0, 1, succeeded=False), read(1, 2, 3)],
    "unknown swap ignores its condition": [swap(5, 1, 0, UNKNOWN), read(1, 2, 3)],
    "write lands on another key": [write(1, 0, 1), read(1, 2, 3, key="other")],
}
GOOD = {
    "nothing": [],
    "one after another": [read(None, 0, 1), write(1, 2, 3), swap(1, 2, 4, 5), write(None, 6, 7), read(None, 8, 9)],
    "read during a write sees either": [write(1, 0, 9), read(None, 1, 2), read(1, 3, 4)],
    "the write that began first lands last": [write(1, 0, 5), write(2, 1, 2), read(1, 6, 7)],
    "operations that touch may go either way": [write(1, 0, 1), read(None, 1, 2)],
    "unknown write never lands": [write(1, 0, UNKNOWN), read(None, 8, 9)],
    "unknown write lands much later": [write(1, 0, UNKNOWN), write(2, 1, 2), read(2, 3, 4), read(1, 8, 9)],
    "unknown write explains a failed swap": [write(1, 0, UNKNOWN), swap(None, 2, 1, 2, succeeded=False)],
    "unknown swaps chain": [swap(2, 3, 0, UNKNOWN), swap(1, 2, 0, UNKNOWN), write(1, 0, UNKNOWN), read(3, 1, 2)],
    "of two unknown writes that would do, one is needed later": [
        *(write(value, 0, UNKNOWN) for value in (1, 2)),
        swap(None, 9, 1, 2, succeeded=False),
        write(3, 3, 4),
        read(2, 5, 6),
    ],
    "unknown read says nothing": [read(7, 0, UNKNOWN)],
    "one of two swaps wins": [swap(None, 1, 0, 2, succeeded=False), swap(None, 2, 1, 3), read(2, 4, 5)],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_history_is_caught_at_its_last_operation(name):
    culprit = BAD[name][-1]

    assert find_violation(BAD[name]) == Violation(culprit.key, culprit)


@pytest.mark.parametrize("name", GOOD)
def test_a_good_history_passes(name):
    assert find_violation(GOOD[name]) is None


def explains(order):
    """Return whether the operations could have taken effect in this order. Unknown ones that never did go last."""
    value, now = None, 0
    for operation in order:
        now = max(now, operation.start)
        matches = value == (operation.value if operation.kind == "read" else operation.expected)
        if operation.end is not UNKNOWN:
            reported = operation.kind == "read" or operation.succeeded
            if operation.end < now or (operation.kind != "write" and matches != reported):
                return False
        if operation.kind == "write" or (operation.kind == "swap" and matches):
            value = operation.value
    return True


def small_history(chance):
    def operation():
        kind, start = chance.choice(["read", "write", "swap"]), chance.randrange(8)
        end = UNKNOWN if chance.random() < 0.35 else start + chance.randrange(4)
        return Operation(
            "key", kind, chance.choice([None, 1, 2]), start, end, chance.choice([None, 1, 2]), chance.random() < 0.6
        )

    return [operation() for _ in range(chance.randint(2, 6))]


@settings(max_examples=100)
@given(st.integers())
def test_the_verdict_is_that_of_trying_every_order(seed):
    chance = random.Random(seed)

    for history in (small_history(chance) for _ in range(20)):
        assert (find_violation(history) is None) == any(map(explains, permutations(history))), history


def long_history(count=20_000, clients=8, keys=4):
    """Return a history that clients of a correct store could record, in the order in which it took effect."""
    chance, free_at, calls = random.Random(1), [0.0] * clients, []
    for number in range(count):
        start = min(free_at)
        moment = start + chance.expovariate(1)
        free_at[free_at.index(start)] = end = moment + chance.expovariate(1)
        calls.append((moment, number, start, end))
    store, history = {}, []
    for _, number, start, end in sorted(calls):
        key, kind = chance.randrange(keys), chance.choice(["read", "write", "swap"])
        held, unknown = store.get(key), chance.random() < 0.02
        expected = held if chance.random() < 0.7 else chance.randrange(number + 1)
        value = held if kind == "read" else number
        history.append(Operation(key, kind, value, start, UNKNOWN if unknown else end, expected, expected == held))
        if (kind == "write" or expected == held) and not (unknown and chance.random() < 0.5):
            store[key] = value
    return history


def test_a_long_history_passes_until_one_stale_read_is_planted_near_its_end():
    history = long_history()
    assert find_violation(history) is None

    known = [operation for operation in history if operation.key == 0 and operation.end is not UNKNOWN]
    victim = [operation for operation in known if operation.kind == "read"][-5]
    overwritten = [operation for operation in known if operation.kind == "write"][-30]
    history[history.index(victim)] = stale = replace(victim, value=overwritten.value)

    assert find_violation(history) == Violation(0, stale)
