"""Translating a machine's settings for pip into uv's."""

import os

import pytest

import statemachine as sm
from raftctl.runner.drivers.python import index_settings

PRIVATE = "https://ada:hunter%32@example.invalid/simple"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path / "xdg")})

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        (tmp_path / path).chmod(0o600)

    return write


def read(requirements="six", is_other_user=False):
    return index_settings.read(requirements, is_other_user=is_other_user)


def test_the_default_index_follows_pips_precedence_and_then_uvs_and_the_jobs(write):
    write("xdg/pip/pip.conf", "[global]\nindex-url = https://system.invalid")
    write(".config/pip/pip.conf", "[global]\nindex_url = https://user.invalid")
    assert read().variables["UV_DEFAULT_INDEX"] == "https://user.invalid"
    write(".pip/pip.conf", "[install]\nindex-url = https://install.invalid")
    assert read().variables["UV_DEFAULT_INDEX"] == "https://install.invalid"
    os.environ["PIP_INDEX_URL"] = "https://variable.invalid"
    assert read().variables["UV_DEFAULT_INDEX"] == "https://variable.invalid"
    write(".config/uv/uv.toml", '[[index]]\nurl = "https://uv.invalid"\ndefault = true')
    assert "UV_DEFAULT_INDEX" not in read().variables
    assert read("--index-url https://job.invalid\nsix").variables["UV_DEFAULT_INDEX"] == "https://job.invalid"


def test_lists_and_switches_are_translated_and_missing_folders_dropped(write, tmp_path):
    write(".pip/pip.conf", f"[global]\nno-index = yes\ntimeout = 9.5\nfind-links =\n {tmp_path}\n /missing\n {PRIVATE}")

    found = read()

    assert "--no-index" in found.arguments and found.variables["UV_HTTP_TIMEOUT"] == "9"
    assert found.variables["UV_FIND_LINKS"] == f"{tmp_path},{PRIVATE}"
    assert index_settings.redacted("hunter2 hunter%32 https://token@x", found.passwords) == "**** **** https://****@x"


def test_another_user_gets_the_same_indexes_without_the_daemons_credentials(write):
    write(".pip/pip.conf", f"[global]\nindex-url = {PRIVATE}")
    write(".config/uv/uv.toml", f'extra-index-url = ["{PRIVATE}"]')
    os.environ |= {"UV_INDEX": PRIVATE, "UV_INDEX_OURS_PASSWORD": "hunter2", "https_proxy": PRIVATE, "KEY": "hunter2"}

    found = read(is_other_user=True)

    assert "hunter" not in str((found.variables, found.arguments, found.uv_toml))
    assert found.variables["UV_DEFAULT_INDEX"] == "https://example.invalid/simple" and "example" in found.uv_toml


def test_a_malformed_file_is_named_and_not_quoted(write):
    write(".pip/pip.conf", f"index-url = {PRIVATE}")

    with pytest.raises(sm.Conflict, match=r"pip\.conf") as raised:
        read()

    assert "hunter" not in str(raised.value)
