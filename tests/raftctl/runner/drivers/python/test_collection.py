"""Which environments and caches a node deletes."""

import asyncio
import json
import os

import pytest

from raftctl.runner import gc
from raftctl.runner.drivers.python import environments
from raftctl.runner.drivers.python.environments import Environments
from raftctl.runner.supervisor import protocol

NOW, HOUR, DAY = 10**9, 3600, 86400
CACHE = f"cache-own-{protocol.boot_id()}"


@pytest.fixture
def left(tmp_path, monkeypatch):
    """Makes directories that were last used so long ago, where None is an unfinished build, and collects them."""

    def collect(ages, in_use=(), is_low=False):
        monkeypatch.setattr(gc, "is_low_on_space", lambda _: is_low)
        for name, age in ages.items():
            (tmp_path / name / "work/venv").mkdir(parents=True)
            if age is not None:
                ready = {"version": 1, "key": name, "fingerprint": ""}
                (tmp_path / name / "ready").write_text("" if name.startswith("cache") else json.dumps(ready))
                os.utime(tmp_path / name / "ready", (NOW - age, NOW - age))
        kept = Environments(tmp_path, tools=None)
        for name in in_use:
            kept.adopt(f"task of {name}", tmp_path / name / "work/venv")
        asyncio.run(kept.collect(NOW))
        return set(os.listdir(tmp_path))

    return collect


def test_old_and_unfinished_environments_go_unless_a_task_uses_them(left):
    ages = {"recent": 6 * DAY, "old": 8 * DAY, "running": 30 * DAY, "unfinished": None}

    assert left(ages, in_use=["running"]) == {"recent", "running"}


def test_a_cache_goes_after_a_day_or_a_reboot(left):
    assert left({CACHE: HOUR, CACHE.replace("own", "7"): 2 * DAY, "cache-own-earlier-boot": 0}) == {CACHE}


def test_the_least_recently_used_go_when_there_are_too_many(left, monkeypatch):
    monkeypatch.setattr(environments, "MAX_UNUSED", 2)

    assert left({str(hours): hours * HOUR for hours in range(1, 6)}, in_use=["5"]) == {"1", "2", "5"}


def test_a_low_disk_keeps_only_what_running_jobs_need(left):
    ages = {CACHE: 0, "unused": HOUR, "between-tasks": 1, "running": DAY}

    assert left(ages, in_use=["running"], is_low=True) == {"between-tasks", "running"}
