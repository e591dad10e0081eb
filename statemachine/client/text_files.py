"""Reading text files as people really save them."""

import codecs
import re
import sys

from statemachine.kernel.errors import Invalid, TooLarge

MAX_BYTES = 256 * 2**20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_BREAK = re.compile(r"\r{0,2}\n|\r")  # Converting CRLF twice gives CR CR LF.


def read_items(path: str) -> list[str]:
    """The lines of a file that are not blank, as they stand. `-` is stdin."""
    name, data = read_bytes(path, MAX_BYTES)
    return [line for line in lines(decode(data, name)) if line.strip()]


def read_bytes(path: str, limit: int) -> tuple[str, bytes]:
    """What to call a file, and its content. `-` is stdin."""
    name = "standard input" if path == "-" else path
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise Invalid(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise TooLarge(f"{name} is over the limit of {limit // 2**20} MiB")
    return name, data


def lines(text: str) -> list[str]:
    """Files that were joined end to end have a byte-order mark at the start of each."""
    return [line.lstrip("\ufeff") for line in _LINE_BREAK.split(text.rstrip("\x1a"))]


def decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _unmarked(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_BREAK.split(data[: error.start].decode(encoding, errors="replace")))
        raise Invalid(
            f"{name}, line {line}: this is not {encoding.upper()}, and a guess could be wrong.\nSave it as UTF-8."
        ) from None
    if "\0" in text:
        line = len(_LINE_BREAK.split(text[: text.index("\0")]))
        raise Invalid(f"{name}, line {line}: there is a NUL character.\nGive a text file.")
    return text


def _unmarked(data: bytes) -> str:
    """UTF-16 with no mark shows itself, in mostly Latin text, by a NUL in every other byte."""
    even, odd, pairs = data[::2].count(0), data[1::2].count(0), len(data) // 2
    if len(data) % 2 == 0 and 2 * max(even, odd) > pairs and 8 * min(even, odd) <= max(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
