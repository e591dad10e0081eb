"""Whether a node would be killed at logout, with a stand-in for `busctl` that prints what the real one does."""

import json
import os
import pwd

import pytest

from raftctl.daemon.systemd import logind

UID = pwd.getpwnam("nobody").pw_uid
SESSION = f"0::/user.slice/user-{UID}.slice/session-3.scope"
ROOTS_SESSION = "1:name=systemd:/user.slice/user-0.slice/session-c1.scope"
TERMINAL = f"0::/user.slice/user-{UID}.slice/user@{UID}.service/app.slice/terminal.scope"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def ask(cgroup, *properties, code=0):
        lines = "\n".join(
            json.dumps({"type": "b" if each in (True, False) else "as", "data": each}) for each in properties
        )
        (tmp_path / "busctl").write_text(f"#!/bin/sh\necho '{lines}'; exit {code}")
        (tmp_path / "busctl").chmod(0o755)
        (tmp_path / "cgroup").write_text(f"{cgroup}\n")
        return logind.why_killed_at_logout(tmp_path / "cgroup")

    return ask


@pytest.mark.parametrize(
    ("cgroup", "kills", "only", "excluded", "is_killed"),
    [
        (SESSION, True, [], [], True),
        (SESSION, False, [], [], False),
        (SESSION, True, [], ["nobody"], False),
        (SESSION, True, ["other"], [], False),
        (SESSION, False, ["nobody"], [], True),
        (ROOTS_SESSION, True, [], [], False),
        (ROOTS_SESSION, True, [], ["other"], True),
        ("0::/system.slice/cron.service", True, [], [], False),
    ],
)
def test_a_session_is_killed_at_logout_by_loginds_rules(ask, cgroup, kills, only, excluded, is_killed):
    assert ("KillUserProcesses" in (ask(cgroup, kills, only, excluded) or "")) == is_killed


def test_a_users_service_manager_outlives_a_logout_only_if_the_user_lingers(ask):
    assert "linger" in ask(TERMINAL, False)
    assert ask(TERMINAL, True) is None


def test_a_logind_that_does_not_answer_causes_no_warning_or_error(ask):
    assert ask(SESSION, True, [], [], code=1) is None
    assert ask(SESSION, True) is None
