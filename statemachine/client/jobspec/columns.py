"""The names of a sweep's columns: which spellings mean the same column, and which variable holds its value."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from statemachine.kernel.errors import Invalid
from statemachine.model import parameters
from statemachine.model.parameters import MAX_COLUMNS, MAX_NAME, VARIABLE_PREFIX, Column
from statemachine.model.texts import quoted

_VARIABLE = re.compile(rf"{VARIABLE_PREFIX}[A-Z0-9_]+")


def key(name: str) -> str:
    """Return what all spellings of a name share. Letter case is ignored, and spaces, `-` and `_` are alike."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold())


def from_header(cell: str) -> str:
    """Return the name of the column that a header's cell stands for: in lower case, and with `_` for spaces."""
    return "_".join(unicodedata.normalize("NFC", cell).lower().split())


def variable(name: str) -> str:
    """Return a column's environment variable, which has only the characters that a shell allows.

    Accents are dropped, and other letters are spelled by their code points. So are the signs of a name such as `#`.
    """
    letters = [char for char in unicodedata.normalize("NFKD", name).upper() if not unicodedata.combining(char)]
    spelled = "".join(f"U{ord(char):04X}" if char.isalnum() and not char.isascii() else char for char in letters)
    words = re.findall("[A-Z0-9]+", spelled) or [f"U{ord(char):04X}" for char in name]
    return VARIABLE_PREFIX + "_".join(words)


def define(names: Sequence[str]) -> tuple[Column, ...]:
    """Return a column for each name. Raise `Invalid` if two of them could not be told apart."""
    if len(names) > MAX_COLUMNS:
        raise Invalid(f"there are {len(names):,} columns, and the limit is {MAX_COLUMNS}")
    by_key: dict[str, str] = {}
    by_variable: dict[str, Column] = {}
    for name in names:
        if len(name) > MAX_NAME or not name.strip() or not (column := Column(name, variable(name))).is_valid:
            raise Invalid(f"{quoted(name)} cannot name a column. Use from 1 to {MAX_NAME} characters")
        if key(name) in by_key:
            raise Invalid(f"two columns are called {quoted(by_key[key(name)])}. Rename one")
        if other := by_variable.get(column.variable):
            both = f"{quoted(other.name)} and {quoted(name)}"
            raise Invalid(f"the columns {both} would both be in {column.variable}. Rename one")
        by_key[key(name)], by_variable[column.variable] = name, column
    return tuple(by_variable.values())


class Mentions:
    """The columns that a command refers to, by placeholder or by variable."""

    def __init__(self, command: Iterable[str] = ()) -> None:
        arguments = list(command)
        self.placeholders = list(dict.fromkeys(parameters.placeholders(arguments)))
        self.variables = list(dict.fromkeys(name for argument in arguments for name in _VARIABLE.findall(argument)))
        self._known = {*map(key, self.placeholders), *self.variables}

    def __contains__(self, name: str) -> bool:
        return 0 < len(name) <= MAX_NAME and (key(name) in self._known or variable(name) in self._known)
