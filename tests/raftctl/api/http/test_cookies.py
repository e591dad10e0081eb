"""The logins that a server keeps for browsers."""

import asyncio
import errno
import time

import pytest

from raftctl.api.http import cookies
from raftctl.api.http.cookies import LoginCookies

PATH = "/~own"


def log_in(server, subject="ada"):
    cookie = asyncio.run(server.begin(subject, PATH))
    return {cookie.key: cookie.value}


def test_a_restart_keeps_a_login_and_does_not_revive_one_that_has_ended(tmp_path):
    server = LoginCookies(file := tmp_path / "logins.json")
    kept, ended = log_in(server), log_in(server)
    asyncio.run(server.end(ended, PATH))

    assert [LoginCookies(file).subject_of(each, PATH) for each in (kept, ended, {})] == ["ada", None, None]
    assert not any(value in file.read_text() for value in kept.values())


def test_a_logout_on_a_full_disk_outlasts_a_restart(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = LoginCookies(file := tmp_path / "logins.json")
    ended = log_in(server)
    monkeypatch.setattr(cookies, "write_document", fail)
    asyncio.run(server.end(ended, PATH))

    assert server.subject_of(log_in(server), PATH) == "ada"
    assert LoginCookies(file).subject_of(ended, PATH) is None


@pytest.mark.parametrize("content", ["{", '{"format": 99}'])
def test_a_file_that_cannot_be_read_keeps_nobody_from_logging_in(tmp_path, content):
    (file := tmp_path / "logins.json").write_text(content)

    login = log_in(LoginCookies(file))

    assert LoginCookies(file).subject_of(login, PATH) == "ada"


def test_a_login_ends_after_its_lifetime(monkeypatch):
    server, now = LoginCookies(lifetime=60), time.time()
    login = log_in(server)

    for later, subject in (30, "ada"), (90, None):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert server.subject_of(login, PATH) == subject


def test_too_many_logins_end_only_that_subjects_oldest():
    server = LoginCookies()
    other, logins = log_in(server, "other"), [log_in(server) for _ in range(cookies.MAX_PER_SUBJECT + 1)]

    assert [server.subject_of(each, PATH) for each in (other, *logins[:2])] == ["other", None, "ada"]
