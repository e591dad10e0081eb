"""Keys and ranges of keys, in their three forms.

A key is any bytes, and keys are ordered as bytes. Requests carry keys as bytes. A user's program sees text, in which a
byte that is not UTF-8 is a lone surrogate. The store holds a UTF-8 key as text and any other as bytes, in two tables,
since no encoding of all keys as text could keep both the order and the rows that release 0.1 stored.
"""

from collections.abc import Iterable
from typing import Any

from statemachine.kernel import Record
from statemachine.kernel.errors import Invalid, TooLarge

MAX_KEY = 4 * 2**10

StoredKey = str | bytes


class Range(Record):
    """The key `start` or, with `end`, the keys from `start` on that are below `end`. An empty `end` is no limit."""

    start: bytes
    end: bytes | None = None

    def __contains__(self, key: bytes) -> bool:
        if self.end is None:
            return key == self.start
        return self.start <= key and (not self.end or key < self.end)


class NarrowedRange(Range):
    """The keys of a range that also begin with one of some prefixes."""

    prefixes: tuple[bytes, ...] = ()

    def __contains__(self, key: bytes) -> bool:
        return key.startswith(self.prefixes) and super().__contains__(key)


def narrowed(span: Range, prefixes: Iterable[str] | None) -> Range:
    """Return the keys of a range that are under some prefixes. None means all of it."""
    return span if prefixes is None else NarrowedRange(span.start, span.end, tuple(map(str.encode, prefixes)))


def under(prefix: bytes) -> Range:
    """Return the range of the keys that begin with `prefix`."""
    stem = prefix.rstrip(b"\xff")
    return Range(prefix, stem[:-1] + bytes([stem[-1] + 1]) if stem else b"")


def is_under(span: Range, prefixes: tuple[bytes, ...]) -> bool:
    """Return whether a range begins under one of some prefixes, and does not reach past that one."""
    if span.end is None:
        return span.start.startswith(prefixes)
    limits = (under(prefix).end for prefix in prefixes if span.start.startswith(prefix))
    return any(not limit or b"" < span.end <= limit for limit in limits)


def parts_under(span: Range, prefixes: Iterable[str] | None) -> list[Range]:
    """Return the parts of a range that are under some prefixes, in order and without overlap. None means all of it."""
    if prefixes is None:
        return [span]
    if span.end is None:
        return [span] if span.start.startswith(tuple(prefix.encode() for prefix in prefixes)) else []
    parts, covered_to = [], span.start
    for prefix in sorted(prefixes):
        whole = under(prefix.encode())
        if not whole.end:
            return [span]
        start, end = max(whole.start, covered_to), min(whole.end, span.end or whole.end)
        if start < end:
            parts.append(Range(start, covered_to := end))
    return parts


def prefixes_under(prefix: str, prefixes: Iterable[str] | None) -> tuple[str, ...]:
    """Return the prefixes of the keys that are under both `prefix` and one of `prefixes`, as `parts_under` does."""
    return tuple(part.start.decode() for part in parts_under(under(prefix.encode()), prefixes))


def only(key: bytes) -> Range:
    """Return the range, with an end, that has just this key."""
    return Range(key, key + b"\0")


def check(key: bytes) -> None:
    """Raise `Invalid` or `TooLarge` unless this key can be stored."""
    if not key:
        raise Invalid("a key cannot be empty")
    if len(key) > MAX_KEY:
        raise TooLarge("the key is over the limit of 4 KiB")


def as_bytes(key: StoredKey) -> bytes:
    """Return a stored key, or a user's text for a key, as bytes."""
    try:
        return key if isinstance(key, bytes) else key.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise Invalid("a key cannot hold a surrogate, except one that stands for a byte") from None


def as_text(key: StoredKey) -> str:
    """Return a key as a user's program sees it."""
    return key if isinstance(key, str) else key.decode(errors="surrogateescape")


def as_stored(key: bytes) -> StoredKey:
    try:
        return key.decode()
    except UnicodeDecodeError:
        return key


def as_document(key: str) -> dict[str, Any]:
    """Return the fields that name a key in JSON. A key that is not UTF-8 is escaped, and is exact in `key_base64`."""
    stored = as_stored(as_bytes(key))
    return (
        {"key": key}
        if isinstance(stored, str)
        else {"key": stored.decode(errors="backslashreplace"), "key_base64": stored}
    )


def first_text_from(key: bytes) -> str | None:
    """Return the smallest text whose UTF-8 is not below these bytes, or None if all text is below them."""
    try:
        return key.decode()
    except UnicodeDecodeError as error:
        valid, rest = key[: error.start].decode(), key[error.start :]
    low, high = 0, _CHARACTERS  # Search for the first character whose encoding is above the rest of the key.
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _character(middle).encode() >= rest else (middle + 1, high)
    if low < _CHARACTERS:
        return valid + _character(low)
    stem = valid.rstrip(_character(_CHARACTERS - 1))
    return stem[:-1] + _character(_number(stem[-1]) + 1) if stem else None


_SURROGATES = range(0xD800, 0xE000)
_CHARACTERS = 0x110000 - len(_SURROGATES)


def _character(number: int) -> str:
    """Return the character with this position among those that UTF-8 can encode."""
    return chr(number if number < _SURROGATES.start else number + len(_SURROGATES))


def _number(character: str) -> int:
    return ord(character) if ord(character) < _SURROGATES.start else ord(character) - len(_SURROGATES)
