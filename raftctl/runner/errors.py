"""Describes and classifies the errors of the runner's side effects."""

import os

from statemachine.runtime import files


class GpuWithdrawn(Exception):
    """A task that has not started was granted a GPU which its node has since stopped offering."""


def cause_of(error: Exception) -> str:
    """Return an error's message for users: without an error number, and with the file's name if there is one."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    path = error.filename if isinstance(error.filename, str | bytes | os.PathLike) else ""
    return error.strerror + f" ({os.fsencode(path).decode(errors='backslashreplace')})" * bool(path)


def is_out_of_space(error: Exception) -> bool:
    """Return whether an error means a full disk. For another program, such as containerd, only its message can tell."""
    if isinstance(error, OSError):
        return files.is_disk_full(error)
    return "no space left on device" in str(error).lower()
