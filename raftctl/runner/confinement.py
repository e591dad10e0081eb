"""Checks that the user of an operator's task on a manager has no way to the daemon's files.

The cluster has placed the task because its `user` is not called root. Only the node knows what that name stands for.
"""

import grp
import os
import pwd
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from raftctl.runner.task_directory import LaunchUser
from statemachine.kernel.errors import Conflict

ALLOWED_GROUP = "raftctl-tasks"
"""The group of the accounts, besides nobody, that operators may use. Any other may be an admin's, or have sudo."""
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


def check_user(name: str, user: LaunchUser | None, folders: Iterable[Path]) -> None:
    """Raise `Conflict` unless a user is unprivileged and meant for tasks. None stands for the daemon's own user.

    `folders` hold the daemon's data and the programs that it runs. Those of its Python code are added here.
    """
    if cause := "is the daemon's own user" if user is None else _privilege_of(user, folders):
        raise Conflict(f"an operator's task cannot run as {name} on a manager, because {name} {cause}")


def _privilege_of(user: LaunchUser, folders: Iterable[Path]) -> str | None:
    groups = {user.gid, *user.groups}
    for name in _PRIVILEGED_GROUPS:
        if _group_id(name) in groups:
            return f"is in the group {name}"
    trusted = *folders, Path(__file__).parent, *map(Path, (sys.prefix, sys.base_prefix, *sys.path))
    for folder in (each for path in map(Path.resolve, trusted) for each in (path, *path.parents)):
        if folder.exists() and _can_change(folder.stat(), user.uid, groups):
            return f"can change {folder}, which holds the daemon's data or code"
    if user.uid != _user_id("nobody") and _group_id(ALLOWED_GROUP) not in groups:
        return f"is not in the group {ALLOWED_GROUP}. Use nobody, or have an admin add an account to that group"
    return None


def _user_id(name: str) -> int | None:
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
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
