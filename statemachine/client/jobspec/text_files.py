"""Reads text files as editors save them: in UTF-8 or UTF-16, with byte-order marks and any kind of line break."""

import contextlib
import os
import re
from itertools import islice
from typing import BinaryIO

from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.model.jobs.spec import MAX_SLOTS

Source = str | os.PathLike[str] | BinaryIO
"""A file's path, or a file that is open for reading bytes."""

MAX_BYTES = 256 * 2**20

_LINE_BREAK = re.compile(r"\r{0,2}\n|\r")  # Converting CRLF twice gives CR CR LF.
_ITEM = re.compile(r"(?<![^\r\n])\ufeff*+([^\S\r\n]*+\S[^\r\n]*)")
"""Matches a line that is not blank, and captures it without any leading byte-order marks."""
_DOS_END_MARK = "\x1a"


def read_items(source: Source) -> list[str]:
    """Return the lines of a file that are not blank, with their spaces kept."""
    name, text = read_text(source, MAX_BYTES)
    items = [found[1] for found in islice(_ITEM.finditer(text), MAX_SLOTS + 1)]
    if len(items) > MAX_SLOTS:
        raise TooLarge(f"{name} has more items than the limit of {MAX_SLOTS:,} slots in a job")
    return items


def read_null_separated(source: Source) -> list[str]:
    """Return the items of a file in which each ends with a NUL, as from `find -print0`. Empty ones are left out."""
    name, data = read_bytes(source, MAX_BYTES)
    if b"\0" not in data and b"\n" in data:
        raise Invalid(f"{name} has lines, and no NUL character to separate its items.\nLeave out --null.")
    items = []
    for number, found in enumerate(re.finditer(rb"[^\0]+", data), 1):
        if number > MAX_SLOTS:
            raise TooLarge(f"{name} has more items than the limit of {MAX_SLOTS:,} slots in a job")
        try:
            items.append(found[0].decode())
        except UnicodeDecodeError:
            raise Invalid(f"{name}, item {number}: this is not UTF-8") from None
    return items


def read_text(source: Source, limit: int) -> tuple[str, str]:
    """Return a file's name, for use in messages, and its text. Raises `TooLarge` if it has over `limit` bytes."""
    name, data = read_bytes(source, limit)
    return name, decode(data, name)


def read_bytes(source: Source, limit: int) -> tuple[str, bytes]:
    """Return a file's name and its content, as `read_text` does before it decodes that."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "name", "the file"))
    try:
        with open(source, "rb") if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise Invalid(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise TooLarge(f"{name} is over the limit of {limit // 2**20} MiB")
    return name, data


def lines(text: str) -> list[str]:
    """Split text into lines, and drop the byte-order marks that concatenated files leave at the start of a line."""
    return [line.lstrip("\ufeff") for line in _LINE_BREAK.split(text)]


def decode(data: bytes, name: str) -> str:
    """Decode a file as UTF-16 if it has that byte-order mark, and otherwise as UTF-8. Errors name the file and line."""
    import webencodings

    try:
        text, _ = webencodings.decode(data, webencodings.UTF8, errors="strict")
    except UnicodeDecodeError as error:
        line = _count_lines(error.object[: error.start].decode(error.encoding))
        raise Invalid(f"{name}, line {line}: this is not {error.encoding.upper()}.\nSave it as UTF-8.") from None
    if (position := text.find("\0")) >= 0:
        raise Invalid(
            f"{name}, line {_count_lines(text[:position])}: there is a NUL character.\n"
            "Give lines of text, saved as UTF-8. UTF-16 is read only if it has a byte-order mark. "
            "For items that end with a NUL, use `raftctl run --null`."
        )
    return text.rstrip(_DOS_END_MARK)


def _count_lines(text: str) -> int:
    return 1 + sum(1 for _ in _LINE_BREAK.finditer(text))
