"""Decides whether a recorded history of key-value operations is linearizable.

Keys are independent, so each is checked on its own. The algorithm is Wing and Gong's depth-first search for a valid
order, with Lowe's cache of the configurations that were already tried. An operation is "placed" once the search has
given it a position in that order. It is "known" if its client learned the outcome, and "unknown" otherwise.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Operation:
    """One call by one client. Calls that are known to have changed nothing and returned nothing are not recorded.

    A `write` stores `value`, or deletes the key if that is None. A `read` returned `value`. A `swap` stores `value` if
    the key holds `expected`, and `succeeded` says whether it did. An `end` of None means that the outcome is unknown:
    the operation takes effect at any time after `start`, or never.
    """

    key: Hashable
    kind: Literal["read", "write", "swap"]
    value: Hashable
    start: float
    end: float | None
    expected: Hashable = None
    succeeded: bool = True


@dataclass(frozen=True)
class Violation:
    """Evidence that the history of one key is not linearizable."""

    key: Hashable
    operation: Operation
    """The operation that no valid order can explain, together with all those that ended before it."""


def find_violation(history: Iterable[Operation]) -> Violation | None:
    """Return a violation, or None if the history is linearizable. Every key is absent at the start."""
    by_key: dict[Hashable, list[Operation]] = {}
    for operation in history:
        by_key.setdefault(operation.key, []).append(operation)
    for key, operations in by_key.items():
        if stuck := _Search(operations).run():
            return Violation(key, stuck)
    return None


_Configuration = tuple[int, frozenset[int], int, Hashable]
"""A state of the search for a valid order: which operations have been ordered so far, and the key's value after them.

Of the operations with a known outcome, it holds the position of the first that is not yet ordered, and the positions of
the later ones that are. Then come a bit mask of the ordered operations whose outcome is unknown, and the value.
"""


class _Search:
    """The search for a valid order of the operations on one key."""

    def __init__(self, operations: list[Operation]) -> None:
        self._known = sorted((op for op in operations if op.end is not None), key=lambda op: op.start)
        self._unknown = [op for op in operations if op.end is None and op.kind != "read"]
        self._storing: dict[Hashable, list[int]] = {}
        for bit, operation in enumerate(self._unknown):
            self._storing.setdefault(operation.value, []).append(bit)

    def run(self) -> Operation | None:
        """Return None if a valid order exists, or else the operation at which the furthest attempt got stuck."""
        stack: list[_Configuration] = [(0, frozenset(), 0, None)]
        tried: dict[tuple[int, frozenset[int], Hashable], list[int]] = {}
        furthest: Operation | None = None
        while stack:
            first, placed, used, value = stack.pop()
            while first in placed:
                first, placed = first + 1, placed - {first}
            if first == len(self._known):
                return None
            # An unknown operation that is still unused can only help, so a subset already tried covers this one.
            masks = tried.setdefault((first, placed, value), [])
            if any(mask & used == mask for mask in masks):
                continue
            masks.append(used)
            window, due = self._window(first, placed)
            if furthest is None or _end(due) > _end(furthest):
                furthest = due
            stack += self._moves((first, placed, used, value), window, _end(due))
        return furthest

    def _window(self, first: int, placed: frozenset[int]) -> tuple[list[int], Operation]:
        """Return the positions of the operations with known outcomes that may come next, and the first to end."""
        due, window = self._known[first], []
        for position in range(first, len(self._known)):
            operation = self._known[position]
            if operation.start > _end(due):
                break
            if position not in placed:
                window.append(position)
                due = min(due, operation, key=_end)
        return window, due

    def _moves(self, configuration: _Configuration, window: list[int], horizon: float) -> Iterator[_Configuration]:
        """Yield the configurations that can follow this one. The most promising is last, so that it is tried first."""
        first, placed, used, value = configuration
        possible = [position for position in window if _allows(self._known[position], value)]
        for position in possible:
            if not _writes(self._known[position]):  # Placing an operation that writes nothing loses no option.
                yield first, placed | {position}, used, value
                return
        # An unknown operation is only ever needed just before one that it enables.
        for bit in self._enablers([self._known[position] for position in window if position not in possible]):
            operation = self._unknown[bit]
            applies = operation.kind == "write" or operation.expected == value
            if applies and not used >> bit & 1 and operation.start <= horizon and operation.value != value:
                yield first, placed, used | 1 << bit, operation.value
        for position in sorted(possible, key=lambda position: -_end(self._known[position])):
            yield first, placed | {position}, used, self._known[position].value

    def _enablers(self, blocked: list[Operation]) -> Iterable[int]:
        """Return the operations with unknown outcomes that could let one of `blocked` come next in the order.

        Each could do so alone, or when followed by swaps whose outcomes are unknown too.
        """
        if any(operation.kind == "swap" and not operation.succeeded for operation in blocked):
            return range(len(self._unknown))  # Any other value will do.
        wanted = [operation.value if operation.kind == "read" else operation.expected for operation in blocked]
        found: set[int] = set()
        while wanted:
            for bit in self._storing.get(wanted.pop(), ()):
                if bit not in found and self._unknown[bit].kind == "swap":
                    wanted.append(self._unknown[bit].expected)
                found.add(bit)
        return sorted(found)


def _end(operation: Operation) -> float:
    return math.inf if operation.end is None else operation.end


def _writes(operation: Operation) -> bool:
    return operation.kind == "write" or (operation.kind == "swap" and operation.succeeded)


def _allows(operation: Operation, value: Hashable) -> bool:
    """Return whether an operation whose outcome is known could have had that result while the key held `value`."""
    if operation.kind == "swap":
        return (value == operation.expected) == operation.succeeded
    return operation.kind == "write" or value == operation.value
