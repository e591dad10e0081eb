"""Text, handled alike by every Python. `repr` and the methods of `str` go by Unicode tables, which each one extends."""

import re
from string import ascii_lowercase, ascii_uppercase

_UNSEEN = re.compile(r"[\\\x00-\x1f\x7f-\xa0\xad\u200b-\u200f\u2028-\u202f\u2060-\u206f\ud800-\udfff\ufeff]")
_LOWER, _UPPER = str.maketrans(ascii_uppercase, ascii_lowercase), str.maketrans(ascii_lowercase, ascii_uppercase)


def quoted(text: str, limit: int = 80) -> str:
    """The start of a user's text, for a message, with its control and invisible characters spelled out."""
    shown = _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text[:limit])
    return f"'{shown}'"


def lower_ascii(text: str) -> str:
    return text.translate(_LOWER)


def upper_ascii(text: str) -> str:
    return text.translate(_UPPER)
