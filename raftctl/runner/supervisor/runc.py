"""Runs a task's payload and sidecars as containers, which share its root, its network and its limits.

runc is the first process of a PID namespace of its own. So when it is killed, or its supervisor is, the kernel kills
the container too. Every mount is in a namespace that ends with the supervisor, and the bundle, which holds the task's
secrets, is only in memory.
"""

from __future__ import annotations

import contextlib
import json
import os

from raftctl.runner.linux import libc, mounts
from raftctl.runner.supervisor import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_NEW_MOUNTS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x20000000, 0x40000000
_MAX_LINKS = 40


class RuncRuntime:
    """Sets up the namespaces and the root file system of a container task, and executes runc for each part of it."""

    def __init__(self, launch: dict[str, Any]) -> None:
        self._launch, self._container, self._task_path = launch, launch["container"], os.getcwd()
        self._rootfs = os.path.join(self._task_path, protocol.ROOTFS)

    def set_up(self) -> None:
        """Enter the task's network namespace, mount its root file system, and give its files to its user.

        This runs in the supervisor itself, so the supervisor must have reserved the task's ports on the host already.
        """
        with open(self._container["namespace"], "rb") as namespace:
            libc.call("setns", namespace.fileno(), _NEW_NETWORK)
        with contextlib.suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as file:
            file.write("0")
        libc.call("unshare", _NEW_MOUNTS)
        mounts.mount("", "/", flags=mounts.RECURSIVE | mounts.SLAVE)
        for folder in (protocol.ROOTFS, protocol.BUNDLE):
            os.makedirs(folder, exist_ok=True)
        for each in self._container["rootfs"]:
            self._mount_root(each["Type"], each["Source"], each["Options"] or [])
        self._user, self._home = self._look_up_user(*self._container["user"].partition(":")[::2])
        if self._user["uid"]:
            tree = os.walk(protocol.WORK)  # Its lists of folders include the links to folders.
            shipped = (os.path.join(at, name) for at, folders, names in tree for name in folders + names)
            for path in (os.path.join(protocol.WORK, ""), *shipped, *self._container["handed_over"]):
                os.chown(path, self._user["uid"], self._user["gid"], follow_symlinks=False)

    def fork(self) -> int:
        """Fork a child that is the first process of a new PID namespace, and return as `os.fork` does."""
        with open("/proc/self/ns/pid", "rb") as own:
            libc.call("unshare", _NEW_PIDS)
            pid = None
            try:
                return (pid := os.fork())
            finally:
                if pid != 0:
                    libc.call("setns", own.fileno(), _NEW_PIDS)

    def exec_container(self, name: str, command: list[str]) -> None:
        """Write a container's bundle and replace this process with runc. Call this in the child of `fork`."""
        bundle, container = os.path.join(self._task_path, protocol.BUNDLE), self._container
        libc.call("unshare", _NEW_MOUNTS)
        mounts.mount("proc", "/proc", "proc", mounts.NOSUID | mounts.NODEV | mounts.NOEXEC)
        mounts.mount("tmpfs", bundle, "tmpfs", options="mode=700")
        config, env = container["config"], {"HOME": self._home} | self._launch["env"]
        env |= {port: str(to) for port, to in zip(self._launch["ports"], container["targets"], strict=True) if to}
        config["root"], config["linux"]["cgroupsPath"] = {"path": self._rootfs}, f"{container['cgroup']}/{name}"
        config["process"] |= {
            "args": command,
            "env": [f"{key}={value}" for key, value in env.items()],
            "user": self._user,
        }
        with open(os.path.join(bundle, "config.json"), "w") as file:
            json.dump(config, file)
        runc, run = [container["runc"], "--root", bundle], ["run", "--no-new-keyring", "--bundle", bundle]
        if name == protocol.PAYLOAD:  # The payload keeps its cgroup, so that OOM kills can be counted.
            runc += "--log-format", "json", "--log", os.path.join(self._task_path, protocol.RUNTIME_LOG)
            run += "--keep", "--pid-file", os.path.join(self._task_path, protocol.STARTED)
        os.execve(runc[0], [*runc, *run, name], {protocol.LINEAGE: env[protocol.LINEAGE]})

    def _mount_root(self, kind: str, source: str, options: list[str]) -> None:
        """Mount the root file system. An overlay's layers get relative paths, as the options must fit in one page."""
        if kind == "bind":
            mounts.mount(source, self._rootfs, flags=mounts.BIND | mounts.RECURSIVE)
            return
        upper = next((each.removeprefix("upperdir=") for each in options if each.startswith("upperdir=")), "/")
        os.chdir(layers := os.path.dirname(os.path.dirname(upper)))
        try:
            mounts.mount(source, self._rootfs, kind, options=",".join(options).replace(f"{layers}/", ""))
        finally:
            os.chdir(self._task_path)

    def _look_up_user(self, user: str, group: str) -> tuple[dict[str, Any], str]:
        """Return the IDs and the home directory of a user, from the image's own files. A numeric ID needs no entry."""
        account = next((row for row in self._rows("passwd", 7) if user == row[2 if _is_id(user) else 0]), None)
        groups = list(self._rows("group", 4))
        named = next((row[2] for row in groups if row[0] == group), None)
        if not (account or _is_id(user)) or (group and not (named or _is_id(group))):
            raise OSError(0, f"its image has no user {self._container['user'][:100]}")
        uid, gid = int(account[2] if account else user), int(named or group or (account[3] if account else 0))
        others = [int(row[2]) for row in groups if account and not group and account[0] in row[3].split(",")]
        return {"uid": uid, "gid": gid, "additionalGids": [gid, *others]}, account[5] if account else "/"

    def _rows(self, name: str, width: int) -> Iterator[list[str]]:
        """Yield the well-formed rows of the image's /etc/passwd or /etc/group."""
        if (path := _resolve_within(self._rootfs, f"etc/{name}")) and os.path.isfile(path):
            with open(path, errors="replace") as file:
                rows = (line.split(":") for line in file.read(2**22).splitlines())
            yield from (row for row in rows if len(row) == width and all(map(_is_id, row[2 : width // 2 + 1])))


def _is_id(text: str) -> bool:
    """Return whether text is a valid user or group ID. The greatest 32-bit number is not: it means "no change"."""
    return text.isdecimal() and len(text) <= 10 and int(text) < 2**32 - 1


def _resolve_within(root: str, path: str) -> str | None:
    """Resolve a path as a container with this root would, so that no link leads to the host. Return None for a loop."""
    ahead, links = path.split("/"), 0
    behind: list[str] = []
    while ahead:
        if (name := ahead.pop(0)) in ("", ".", ".."):
            behind = behind[:-1] if name == ".." else behind
        elif not os.path.islink(here := os.path.join(root, *behind, name)):
            behind.append(name)
        elif (links := links + 1) > _MAX_LINKS:
            return None
        else:
            target = os.readlink(here)
            behind, ahead = [] if target.startswith("/") else behind, target.split("/") + ahead
    return os.path.join(root, *behind)
