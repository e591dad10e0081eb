"""What went wrong with a side effect, in words, and how long to wait before it is tried again."""

import os
from collections.abc import Iterator

from statemachine.runtime import files


def cause_of(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    path = error.filename if isinstance(error.filename, str | bytes | os.PathLike) else ""
    return error.strerror + f" ({os.fsencode(path).decode(errors='backslashreplace')})" * bool(path)


def is_out_of_space(error: Exception) -> bool:
    """The error of another program, such as containerd, has only its words."""
    if isinstance(error, OSError):
        return files.is_disk_full(error)
    return "no space left on device" in str(error).lower()


def back_offs() -> Iterator[float]:
    pause = 0.5
    while True:
        yield pause
        pause = min(2 * pause, 30.0)
