"""Describes and classifies the errors of the runner's side effects."""

import os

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
