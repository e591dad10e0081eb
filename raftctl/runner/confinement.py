"""Checks that the user of an operator's task on a manager has no way to the daemon's files.

The cluster has placed the task because its `user` is not called root. Only the node knows what that name stands for.
"""

import grp
import os
import stat
import sys
from pathlib import Path

from raftctl.runner.task_directory import LaunchUser
from statemachine.kernel.errors import Conflict

_PRIVILEGED_GROUPS = (
    "root",
    "wheel",
    "sudo",
    "admin",
    "docker",
    "lxd",
    "incus-admin",
    "libvirt",
    "disk",
    "kmem",
    "shadow",
    "staff",
)
"""The groups whose members can become root, read raw disks or memory, or replace the system's programs."""


def check_user(name: str, user: LaunchUser | None, data_dir: Path) -> None:
    """Raise `Conflict` unless a user is unprivileged. None stands for the daemon's own user."""
    if cause := "is the daemon's own user" if user is None else _privilege_of(user, data_dir):
        raise Conflict(f"an operator's task cannot run as {name} on a manager, because {name} {cause}")


def _privilege_of(user: LaunchUser, data_dir: Path) -> str | None:
    groups = {user.gid, *user.groups}
    for name in _PRIVILEGED_GROUPS:
        if _group_id(name) in groups:
            return f"is in the group {name}"
    trusted = data_dir, Path(__file__).parent, Path(sys.prefix), Path(sys.base_prefix)
    for folder in (each for path in map(Path.resolve, trusted) for each in (path, *path.parents)):
        if _can_change(folder.stat(), user.uid, groups):
            return f"can change {folder}, which holds the daemon's data or code"
    return None


def _group_id(name: str) -> int | None:
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        return None


def _can_change(folder: os.stat_result, uid: int, groups: set[int]) -> bool:
    """Return whether a user could rename another's entry in a folder. The sticky bit, as on /tmp, prevents that."""
    is_writable = folder.st_mode & (stat.S_IWGRP if folder.st_gid in groups else stat.S_IWOTH)
    return folder.st_uid == uid or bool(is_writable and not folder.st_mode & stat.S_ISVTX)
