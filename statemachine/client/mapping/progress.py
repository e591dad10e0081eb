"""What a map writes to the caller's stderr: a line of progress, and whatever the function has printed."""

import shutil
import sys


class Progress:
    """A line that is redrawn in place. By default, it is shown only on a terminal or in a notebook."""

    def __init__(self, is_wanted: bool | None) -> None:
        self._stream, self._shown = sys.stderr, ""
        is_notebook = type(self._stream).__module__.startswith("ipykernel")
        self.is_enabled = bool(self._stream) and (
            is_notebook or self._stream.isatty() if is_wanted is None else is_wanted
        )

    def draw(self, name: str, done: int, total: int, reason: str | None) -> None:
        line = f"{name}: {done:,} of {total:,} inputs{f', {reason}' if reason else ''}"
        line = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
        if self.is_enabled:
            self._write(f"\r{line.ljust(len(self._shown))}\r")  # The program's own output then overwrites the line.
            self._shown = line

    def clear(self) -> None:
        if self._shown:
            self._write(f"\r{' ' * len(self._shown)}\r")
            self._shown = ""

    def say(self, text: str) -> None:
        if text:
            self.clear()
            self._write(text)

    def _write(self, text: str) -> None:
        if self._stream and not self._stream.closed:
            self._stream.write(text)
            self._stream.flush()
