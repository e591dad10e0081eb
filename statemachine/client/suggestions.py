"""Finds the name that a mistyped command, option or field stands for.

A wrong suggestion is worse than none, so a name that merely looks alike, as `save` does for `scale`, is not offered.
"""

from collections.abc import Callable, Iterable
from itertools import takewhile

_SHORTEST_ABBREVIATION = 3


def intended(word: str, names: Iterable[str]) -> str | None:
    """Return the name that `word` misspells or abbreviates, or None unless there is exactly one.

    Letter case, `-` and `_` are ignored.
    """
    typed, known = _letters(word), {name: _letters(name) for name in names}
    tests: tuple[Callable[[str, str], bool], ...] = str.__eq__, _is_misspelling, _is_abbreviation
    for matches in tests:
        if found := [name for name, letters in known.items() if matches(typed, letters)]:
            return found[0] if len(found) == 1 else None
    return None


def _letters(word: str) -> str:
    return word.lower().replace("-", "").replace("_", "")


def _is_misspelling(typed: str, name: str) -> bool:
    """Return whether two neighbouring letters are swapped, or one letter after the first is wrong, missing or added.

    Among words of up to three letters, such as `rm` and `rmi`, one letter makes another word.
    """
    start = _common_start(typed, name)
    end = _common_start(typed[start:][::-1], name[start:][::-1])
    wrong, right = typed[start : len(typed) - end], name[start : len(name) - end]
    if len(wrong) == 2 and wrong == right[::-1]:
        return True
    return start > 0 and max(len(wrong), len(right)) == 1 and max(len(typed), len(name)) > 3


def _common_start(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other)))


def _is_abbreviation(typed: str, name: str) -> bool:
    return len(typed) >= _SHORTEST_ABBREVIATION and name.startswith(typed)
