"""Printing results on stdout and messages on stderr. Control characters are escaped, so they never reach a terminal."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime

import click
import msgspec

from statemachine.kernel.redaction import redact

_GAP = "  "
_MIN_WRAP_WIDTH = 20
"""The fewest columns in which a row's last cell is wrapped. With fewer, the terminal wraps the row."""
STATE_STYLES = {
    **dict.fromkeys(("ready", "succeeded", "ok"), "green"),
    **dict.fromkeys(("joining", "pending", "assigned", "cordoned", "draining", "stopped"), "yellow"),
    **dict.fromkeys(("provisioning", "releasing", "moving", "warning"), "yellow"),
    **dict.fromkeys(("down", "failed", "lost", "crash-loop", "critical"), "red"),
}

errors_as_json = False
"""Whether this process was run with `--format json`."""


def escaped(text: str) -> str:
    """Return `text` with its unprintable characters replaced by backslash escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def say(message: str) -> None:
    """Print a message for people on stderr."""
    print(_escaped_lines(message), file=sys.stderr, flush=True)


def error(message: str, code: str) -> None:
    """Print an error on stderr, without any secret in it: as text, or with its stable `code` as one line of JSON."""
    if errors_as_json:
        document = {"error": _escaped_lines(redact(message)), "code": code}
        click.echo(msgspec.json.format(msgspec.json.encode(document), indent=0), err=True)
    else:
        say(f"error: {redact(message)}")


def json(document: object) -> None:
    """Print a document on stdout as indented JSON."""
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns, under `headers` if there are any. Only on a terminal are long rows wrapped."""
    lines = [list(headers)] * bool(headers) + [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)][:-1]
    indent = sum(widths) + len(_GAP) * len(widths)
    room = os.get_terminal_size(sys.stdout.fileno()).columns - indent if sys.stdout.isatty() else 0
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def styled(cell: str, is_header: bool) -> str:
        if coloured and (is_header or cell in STATE_STYLES):
            return click.style(cell, bold=True) if is_header else click.style(cell, fg=STATE_STYLES[cell])
        return cell

    for number, (*cells, last) in enumerate(lines):
        is_header = bool(headers) and number == 0
        padded = (
            styled(cell, is_header) + " " * (width - len(cell)) for cell, width in zip(cells, widths, strict=True)
        )
        if _MIN_WRAP_WIDTH <= room < len(last):  # Only between words: a name or an ID that is split cannot be copied.
            last = f"\n{' ' * indent}".join(textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False))
        print(_GAP.join([*padded, styled(last, is_header)]).rstrip())


def counted(number: int, noun: str) -> str:
    """Return a number with its noun in the singular or plural, such as `1 file` or `2,000 files`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """Format seconds as a user would type them, such as `90s` or `7d`."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds and not seconds % length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.12g}s"


def _escaped_lines(text: str) -> str:
    return "\n".join(map(escaped, text.split("\n")))


def cell(value: object) -> str:
    """Return a value as a table shows it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    return "-" if value is None else escaped(str(value))
