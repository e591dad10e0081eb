"""What a map writes to the caller's stderr: a line of progress, and whatever the function has printed."""

import contextlib
import shutil
import sys
from collections.abc import Iterator


class Progress:
    """A line that is redrawn in place. By default, it is shown only on a terminal or in a notebook."""

    def __init__(self, is_wanted: bool | None) -> None:
        self._stream, self._shown = sys.stderr, ""
        self._line, self._is_showing = "", False
        is_notebook = type(self._stream).__module__.startswith("ipykernel")
        self.is_enabled = bool(self._stream) and (
            is_notebook or self._stream.isatty() if is_wanted is None else is_wanted
        )

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Show the line during the block. The program's own output, which comes between blocks, is never mixed in."""
        self._is_showing = True
        self._draw()
        try:
            yield
        finally:
            self._is_showing = False
            self._clear()

    def update(self, name: str, done: int, total: int, reason: str | None) -> None:
        line = f"{name}: {done:,} of {total:,} inputs{f', {reason}' if reason else ''}"
        self._line = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
        self._draw()

    def _draw(self) -> None:
        if self.is_enabled and self._is_showing and self._line:
            self._write(f"\r{self._line.ljust(len(self._shown))}")
            self._shown = self._line

    def _clear(self) -> None:
        if self._shown:
            self._write(f"\r{' ' * len(self._shown)}\r")
            self._shown = ""

    def say(self, text: str) -> None:
        if text:
            self._clear()
            self._write(text)

    def _write(self, text: str) -> None:
        if self._stream and not self._stream.closed:
            self._stream.write(text)
            self._stream.flush()
