"""Finds out whether logind will kill a daemon that this process starts, when its user logs out."""

import json
import pwd
import re
import subprocess
from pathlib import Path
from typing import Any

_LOGIN = re.compile(r"/user-(?P<uid>\d+)\.slice/(?:(?P<session>session-[^/\n]+\.scope)|user@\d+\.service)")
_SERVICE, _OBJECT = "org.freedesktop.login1", "/org/freedesktop/login1"
_TIMEOUT = 5.0


def why_killed_at_logout(cgroups: Path = Path("/proc/self/cgroup")) -> str | None:
    """Return why this process's children will be killed at logout, or None if they will not or logind does not say.

    logind is asked, because the default of `KillUserProcesses=` is compiled in and differs between distributions.
    """
    try:
        if not (login := _LOGIN.search(cgroups.read_text())):
            return None
        user = pwd.getpwuid(int(login["uid"])).pw_name  # This is who logged in, even under `sudo`.
        if login["session"]:
            return "logind kills this session's processes (KillUserProcesses=)" if _kills_sessions_of(user) else None
        [lingers] = _properties(f"{_OBJECT}/user/_{login['uid']}", "User", "Linger")
        return None if lingers else f"it runs under the service manager of {user}, who does not linger"
    except (OSError, KeyError, ValueError, subprocess.SubprocessError):
        return None


def _kills_sessions_of(user: str) -> bool:
    """Apply the rules of logind.conf(5), by which root is excluded unless `KillExcludeUsers=` is set."""
    kills, only, excluded = _properties(_OBJECT, "Manager", "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    return user not in (excluded or ["root"]) and bool(user in only if only else kills)


def _properties(path: str, interface: str, *names: str) -> list[Any]:
    command = "busctl", "--json=short", "get-property", _SERVICE, path, f"{_SERVICE}.{interface}", *names
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_TIMEOUT)
    return [json.loads(line)["data"] for line in answer.stdout.splitlines()]
