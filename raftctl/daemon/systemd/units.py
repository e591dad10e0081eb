"""Writes the systemd units that run a node, filled in for this installation and one data directory."""

import os
import pwd
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from statemachine.kernel.errors import Conflict, Denied, Invalid, NotFound

NAMES = "raftctl.service", "raftctl-tasks.service"
DEFAULT_USER = "raftctl"
_SYSTEM_FOLDER = Path("/etc/systemd/system")
_HEADER = "# Written by `raftctl systemd install`, which replaces this file. Make changes with `systemctl edit`.\n"
_UNQUOTABLE = re.compile(r"""["'\\$]""")
_USER_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)


class Installation(NamedTuple):
    """The units that were written, and the user that they run the node as."""

    files: list[Path]
    user: str
    is_system: bool
    """Whether they are units of the system's service manager, and not of the user's own."""
    changed: bool


def render(*, is_system: bool, python: str, data_dir: str, user: str) -> dict[str, str]:
    """Return the text of each unit, by its name."""
    templates = resources.files(__package__) / ("system" if is_system else "user")
    values = {"python": _escaped(python), "data_dir": _escaped(data_dir), "user": user}
    return {name: _HEADER + (templates / name).read_text().format_map(values) for name in NAMES}


def install(data_dir: Path, run_as: str | None, folder: Path | None, *, force: bool) -> Installation:
    """Write system units if this process is root, and otherwise user units. Create the data directory if it is missing.

    Nothing is written unless every check passes, and no existing file changes its owner.
    """
    is_system = os.geteuid() == 0
    account = _account(data_dir, run_as)
    folder = folder or (_SYSTEM_FOLDER if is_system else _user_folder())
    user = account.pw_name if _USER_NAME.fullmatch(account.pw_name) else str(account.pw_uid)
    rendered = render(is_system=is_system, python=sys.executable, data_dir=str(data_dir), user=user)
    wanted = {folder / name: text.encode() for name, text in rendered.items()}
    found = {path: path.read_bytes() for path in wanted if path.exists()}
    foreign = [str(path) for path, content in found.items() if not content.startswith(_HEADER.encode())]
    if foreign and not force:
        raise Conflict(
            f"this command did not write {' and '.join(foreign)}.\n"
            "Move any changes of your own to a drop-in with `systemctl edit`, and add --force.",
            code="unit_exists",
        )
    if is_new := not data_dir.exists():
        data_dir.mkdir(mode=0o700, parents=True)
        os.chown(data_dir, account.pw_uid, account.pw_gid if is_system else -1, follow_symlinks=False)
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in wanted.items():
        if found.get(path) != content:
            path.unlink(missing_ok=True)  # It may be a link, as a masked unit is.
            path.write_bytes(content)
            path.chmod(0o644)
    return Installation(list(wanted), account.pw_name, is_system, changed=is_new or found != wanted)


def can_start(user: str) -> bool:
    """Return whether a user may run this installation, as only its owner may if it is in a private home directory.

    This needs root.
    """
    account, command = pwd.getpwnam(user), (sys.executable, "-P", "-m", "raftctl", "--version")
    try:
        groups = os.getgrouplist(user, account.pw_gid)
        done = subprocess.run(
            command, capture_output=True, cwd="/", env={}, user=user, group=account.pw_gid, extra_groups=groups
        )
    except PermissionError:
        return False
    return done.returncode == 0


def _account(data_dir: Path, run_as: str | None) -> pwd.struct_passwd:
    """Return the user that the node runs as, which must own the data directory if that exists."""
    owner = data_dir.stat().st_uid if data_dir.exists() else None
    default = os.geteuid() or (DEFAULT_USER if owner is None else owner)
    wanted = default if run_as is None else run_as
    try:
        account = pwd.getpwuid(wanted) if isinstance(wanted, int) else pwd.getpwnam(wanted)
    except KeyError:
        raise NotFound(
            f"there is no user {wanted} on this machine.\n"
            "Create it with `useradd --system --create-home`, or name another with --run-as. Containers need root.",
            code="no_account",
        ) from None
    if os.geteuid() not in (0, account.pw_uid):
        raise Denied(f"only root can install units that run a node as {account.pw_name}")
    if owner not in (None, account.pw_uid):
        raise Conflict(
            f"{data_dir} belongs to {_name_of(owner)}, so a node that runs as {account.pw_name} cannot use it.\n"
            "Run the node as its owner, or pick another with --data-dir.",
            code="wrong_owner",
        )
    return account


def _name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "systemd/user"


def _escaped(path: str) -> str:
    """Return a path as it must be written between double quotes in a unit."""
    if _UNQUOTABLE.search(path) or not path.isprintable():
        raise Invalid(f"a unit cannot name {path!r}, which has a quote, a backslash, a $ or an unprintable character")
    return path.replace("%", "%%")
