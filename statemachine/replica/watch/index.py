"""An index of key ranges, which finds those that hold a key without looking at the others.

A range is filed under its stem, which is a prefix that all of its keys share. A search looks up the key's own prefixes,
but only those that are as long as some stem. So its cost does not grow with the number of keys and prefixes watched.
"""

from collections import Counter
from typing import Generic, TypeVar

from statemachine.model.kv.keys import Range, under

T = TypeVar("T")


class RangeIndex(Generic[T]):
    """A mapping from ranges to values, which can be searched by key."""

    def __init__(self) -> None:
        self._by_stem: dict[bytes, dict[Range, T]] = {}
        self._stem_lengths: Counter[int] = Counter()

    def get(self, span: Range) -> T | None:
        return self._by_stem.get(_stem(span), {}).get(span)

    def add(self, span: Range, value: T) -> None:
        if (stem := _stem(span)) not in self._by_stem:
            self._by_stem[stem] = {}
            self._stem_lengths[len(stem)] += 1
        self._by_stem[stem][span] = value

    def remove(self, span: Range) -> None:
        stem = _stem(span)
        del self._by_stem[stem][span]
        if not self._by_stem[stem]:
            del self._by_stem[stem]
            self._stem_lengths[len(stem)] -= 1
            if not self._stem_lengths[len(stem)]:
                del self._stem_lengths[len(stem)]

    def values(self) -> list[T]:
        return [value for ranges in self._by_stem.values() for value in ranges.values()]

    def holding(self, key: bytes) -> list[T]:
        """Return the values of the ranges that hold a key."""
        found: list[T] = []
        for length in self._stem_lengths:
            if length <= len(key) and (ranges := self._by_stem.get(key[:length])):
                found += [value for span, value in ranges.items() if key in span]
        return found


def _stem(span: Range) -> bytes:
    if span.end is None or span == under(span.start):
        return span.start
    pairs = enumerate(zip(span.start, span.end, strict=False))
    return span.start[: next((at for at, (low, high) in pairs if low != high), len(span.end))]
