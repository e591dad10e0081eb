"""How nodes, jobs and tasks are named and found."""

import re
from hashlib import blake2b
from itertools import islice, takewhile

from statemachine.kernel.errors import Invalid, NotFound
from statemachine.kernel.records import encode
from statemachine.kernel.tables import Index, R, Table, entry_in
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.texts import quoted, upper_ascii

_MIN_PREFIX = 4
"""A shorter one is too likely to be a mistaken name, such as `a`."""
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def check_name(noun: str, name: str) -> None:
    if not is_name(name):
        raise Invalid(
            f"{quoted(name)} cannot name a {noun}. Use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )


def as_name(text: str, fallback: str) -> str:
    """A valid name that resembles `text`, with room for a suffix."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("_.-")[:48] or fallback


def in_variable(name: str) -> str:
    """How a port or a disk is spelled in the name of an environment variable."""
    return re.sub(r"[.-]", "_", upper_ascii(name))


def new_id(tx: Transaction) -> str:
    """An ID whose first few characters are likely to be unique."""
    return blake2b(encode((tx.next_token(), tx.now)), digest_size=8).hexdigest()


def by_id_prefix(view: View, ids: Index[str, R] | Table[str, R], noun: str, prefix: str) -> R:
    """The one record whose key, or value in an index, begins with `prefix`."""

    def matches(row: tuple[str, R]) -> bool:
        entry = entry_in(ids, *row) if isinstance(ids, Index) else row
        return bool(entry and entry[0].startswith(prefix))

    rows = view.find(ids, start=(prefix,)) if isinstance(ids, Index) else view.items(ids, prefix)
    found = list(islice(takewhile(matches, rows), 2)) if len(prefix) >= _MIN_PREFIX else []
    if not found:
        too_short = f" The start of an ID needs {_MIN_PREFIX} characters." * (len(prefix) < _MIN_PREFIX)
        raise NotFound(f"there is no {noun} called {quoted(prefix)}.\nRun `raftctl {noun} ls` to see them.{too_short}")
    if len(found) > 1:
        raise Invalid(
            f"more than one {noun} ID begins with {quoted(prefix, 200)}. Give more of it.", code="ambiguous_id"
        )
    return found[0][1]
