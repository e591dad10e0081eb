"""Results go to stdout, and messages to stderr. Whatever users wrote is shown as text, and never acts on a terminal."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime

import click
import msgspec

from statemachine.kernel.redaction import redact

_GAP = "  "
_LEAST_ROOM = 20
"""With fewer columns left for its last cell, a row is left for the terminal to wrap."""
_STATE_STYLES = {
    **dict.fromkeys(("ready", "succeeded", "ok"), "green"),
    **dict.fromkeys(("joining", "pending", "assigned", "cordoned", "draining", "stopped"), "yellow"),
    **dict.fromkeys(("provisioning", "releasing", "moving"), "yellow"),
    **dict.fromkeys(("down", "failed", "lost"), "red"),
}

errors_as_json = False
"""Whether this process was run with `--format json`."""


def inert(text: str) -> str:
    """`text` with its control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(message: str) -> None:
    """Print a message for people on stderr."""
    print(_inert_lines(message), file=sys.stderr, flush=True)


def error(message: str, code: str) -> None:
    """Print an error on stderr, without any secret in it: as text, or with its stable `code` as one line of JSON."""
    if errors_as_json:
        document = {"error": _inert_lines(redact(message)), "code": code}
        click.echo(msgspec.json.format(msgspec.json.encode(document), indent=0), err=True)
    else:
        say(f"error: {redact(message)}")


def json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. With no headers, it is a list of fields. Piped, each row stays on one line."""
    lines = [list(headers)] * bool(headers) + [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    indent = sum(widths) + len(_GAP) * len(widths)
    room = _columns() - indent
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def styled(cell: str, is_header: bool) -> str:
        if coloured and (is_header or cell in _STATE_STYLES):
            return click.style(cell, bold=True) if is_header else click.style(cell, fg=_STATE_STYLES[cell])
        return cell

    for number, (*cells, last) in enumerate(lines):
        is_header = bool(headers) and number == 0
        padded = (
            styled(cell, is_header) + " " * (width - len(cell)) for cell, width in zip(cells, widths, strict=True)
        )
        if _LEAST_ROOM <= room < len(last):  # Only between words: a name or an ID that is split cannot be copied.
            last = f"\n{' ' * indent}".join(textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False))
        print(_GAP.join([*padded, styled(last, is_header)]).rstrip())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """As it would be typed."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds and not seconds % length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.12g}s"


def _inert_lines(text: str) -> str:
    return "\n".join(map(inert, text.split("\n")))


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return "-" if value is None else inert(str(value))


def _columns() -> int:
    """The width of the terminal, or 0 if there is none."""
    return os.get_terminal_size(sys.stdout.fileno()).columns if sys.stdout.isatty() else 0
