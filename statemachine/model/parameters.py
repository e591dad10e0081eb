"""The named parameters of a sweep, which is a job with `each_row` or `matrix`, and how their values reach a task.

A sweep's spec lists its columns, and each slot's item is its row: a JSON array with a text for each column. The client
has already written each placeholder in the command with its column's exact name, so nothing here depends on Unicode
tables, which could differ between replicas.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat

import msgspec

from statemachine.kernel import Record

MAX_COLUMNS = 256
MAX_NAME = 200
VARIABLE_PREFIX = "RAFTCTL_PARAM_"

_VARIABLE = re.compile(rf"{VARIABLE_PREFIX}[A-Z0-9_]{{1,2000}}")
_BRACES = re.compile(
    r"""
      (?<![A-Za-z0-9_./-]) (?:[fF][rR]?|[rR][fF]) \\? (?:"[^"]*+"|'[^']*+')  # A Python f-string.
    | \$\{ [^{}]*+ \}                                                        # A shell's variable.
    | \{\{ [^{}]*+ \}\}                                                      # A template's field.
    | \{ (?P<name>[^{}]++) \}
    """,
    re.VERBOSE,
)
"""Matches a placeholder, or else braces that belong to another language, and so are left alone."""
_NEEDS_QUOTES = re.compile(r'[\x00- "]')
_decode_row = msgspec.json.Decoder(list[str]).decode


class Column(Record):
    """One parameter of a sweep: the name in its placeholder, and the environment variable that holds its value."""

    name: str
    variable: str

    @property
    def is_valid(self) -> bool:
        return 0 < len(self.name) <= MAX_NAME and _VARIABLE.fullmatch(self.variable) is not None


def encode_row(values: Sequence[str]) -> str:
    return msgspec.json.encode(values).decode()


def by_name(columns: Sequence[Column], item: str) -> dict[str, str]:
    """Return a row's values by column. Those that a malformed item lacks are empty."""
    try:
        values = _decode_row(item)
    except msgspec.DecodeError:
        values = []
    return dict(zip((column.name for column in columns), chain(values, repeat("")), strict=False))


def variables(columns: Sequence[Column], item: str) -> dict[str, str]:
    """Return the environment variables that give a task its row."""
    row = by_name(columns, item)
    return {column.variable: row[column.name] for column in columns} | {"RAFTCTL_ITEM": label(row)}


def label(row: dict[str, str]) -> str:
    """Return a row as people see it, such as `lr=0.1 model="big one"`."""
    return " ".join(
        f"{name}={msgspec.json.encode(value).decode() if _NEEDS_QUOTES.search(value) else value}"
        for name, value in row.items()
    )


def placeholders(arguments: Iterable[str]) -> Iterator[str]:
    """Yield the text between each pair of braces that could name a column."""
    return (name for argument in arguments if "{" in argument for name in _BRACES.findall(argument) if name)


def substitute(argument: str, value_of: Callable[[str], str | None]) -> str:
    """Replace each placeholder for which `value_of` has a value. That takes one pass, so no value is read again."""

    def replacement(found: re.Match[str]) -> str:
        value = value_of(found["name"]) if found["name"] else None
        return found[0] if value is None else value

    return _BRACES.sub(replacement, argument)
