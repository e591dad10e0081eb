"""String functions for commands, which give the same result on every version of Python.

`repr` and the case methods of `str` depend on Unicode tables that change between versions, so replicas that used them
could diverge.
"""

import re
from string import ascii_lowercase, ascii_uppercase

_INVISIBLE = re.compile(r"[\\\x00-\x1f\x7f-\xa0\xad\u200b-\u200f\u2028-\u202f\u2060-\u206f\ud800-\udfff\ufeff]")
_LOWER, _UPPER = str.maketrans(ascii_uppercase, ascii_lowercase), str.maketrans(ascii_lowercase, ascii_uppercase)


def quoted(text: str, limit: int = 80) -> str:
    """Quote the first `limit` characters of a user's text for a message, escaping control and invisible characters."""
    shown = _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text[:limit])
    return f"'{shown}'"


def lower_ascii(text: str) -> str:
    return text.translate(_LOWER)


def upper_ascii(text: str) -> str:
    return text.translate(_UPPER)
