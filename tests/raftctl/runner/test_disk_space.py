"""Measuring a task's disk space, and the rule that decides which task is blamed for a full disk."""

import os
from types import SimpleNamespace

import pytest

from raftctl.runner.supervisor import usage
from raftctl.runner.supervisor.usage import BYTES, Level, Usage, UsageHistory
from statemachine.node import free_space

MIB = 2**20
DISK = 1, BYTES


def blame(*samples):
    """Return the task that is blamed at the last sample. A sample is the MiB free out of 200, and each task's MiB."""
    history = UsageHistory()
    for free, sizes in samples:
        usages = {task: Usage() for task in sizes}
        for task, size in sizes.items():
            usages[task].own[DISK] = size * MIB
        culprit = history.add({DISK: Level(BYTES, free * MIB, 200 * MIB)}, usages)
    return culprit


@pytest.mark.parametrize(
    ("samples", "culprit"),
    [
        pytest.param([(200, {}), (0, {"new": 200})], "new", id="filled between two samples"),
        pytest.param([(80, {"old": 120}), (5, {"old": 120, "new": 75})], "new", id="growing beside a larger one"),
        pytest.param([(200, {}), (5, {"a": 60, "b": 70, "c": 65})], "b", id="several together"),
        pytest.param([(200, {}), (25, {"a": 175}), (9, {"a": 175, "b": 16})], "a", id="the last straw"),
        pytest.param([(200, {}), (25, {}), (0, {"new": 25})], "new", id="the rest of what another left"),
        pytest.param([(80, {"old": 120}), (0, {"old": 121})], None, id="something else"),
        pytest.param([(200, {}), (30, {"idle": 170}), (0, {"idle": 170})], None, id="something else, after a task"),
        pytest.param(
            [(200, {}), (30, {"idle": 170}), (11, {"idle": 170}), (9, {"idle": 170})],
            None,
            id="something else, slowly, after a task",
        ),
        pytest.param([(200, {}), (11, {"slow": 189}), (9, {"slow": 191})], "slow", id="slowly"),
        pytest.param([(200, {}), (10, {"log": 1}), (9, {"log": 2})], None, id="a trickle across the level"),
        pytest.param([(200, {}), (15, {"large": 185})], None, id="low but not critical"),
    ],
)
def test_the_task_whose_growth_explains_the_loss_is_blamed(samples, culprit):
    assert blame(*samples) == culprit


def test_a_task_is_measured_without_following_links_and_with_each_file_once(tmp_path, nest):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "outside").write_bytes(os.urandom(4 * MIB))
    (work / "link").symlink_to(tmp_path)
    (work / "file").write_bytes(os.urandom(MIB))
    (work / "same").hardlink_to(work / "file")
    (work / "sparse").touch()
    os.truncate(work / "sparse", 2**30)
    storage = {"folders": [str(work)], "layers": [], "disks": [], "prepared_at": 0}

    assert usage.measure_now(storage, 0).own_bytes // MIB == 1
    nest(work)
    assert usage.measure_now(storage, 0).own[work.stat().st_dev, usage.INODES] > 1100


@pytest.mark.parametrize(
    ("total", "free", "inodes", "is_low"),
    [
        (250_000, 2000, 10**6, False),
        (250_000, 500, 10**6, True),
        (200, 21, 10**6, False),
        (200, 19, 10**6, True),
        (200, 100, 9, True),
    ],
)
def test_the_runner_and_the_status_check_agree_on_when_space_is_low(tmp_path, monkeypatch, total, free, inodes, is_low):
    counts = SimpleNamespace(f_frsize=MIB, f_blocks=total, f_bavail=free, f_bfree=free, f_files=10**7, f_favail=inodes)
    monkeypatch.setattr(os, "statvfs", lambda _: counts)

    assert any(level.is_low for level in usage.levels([str(tmp_path)]).values()) == is_low
    assert free_space.disk_check(tmp_path).ok != is_low


def test_the_advice_names_the_largest_directory_and_its_command(tmp_path):
    for name, mib in (("raft", 1), ("disks", 3), ("tasks", 2)):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner/file").write_bytes(os.urandom(mib * MIB))

    advice = free_space.advice(tmp_path)

    assert str(tmp_path / "disks") in advice and "raftctl disk rm" in advice


def test_the_advice_begins_with_other_files_if_they_take_most_of_the_space(tmp_path, monkeypatch):
    (tmp_path / "raft").mkdir()
    (tmp_path / "raft/log").write_bytes(os.urandom(MIB))
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_frsize=MIB, f_blocks=200, f_bfree=0))

    advice = free_space.advice(tmp_path)

    assert advice.index("199 MiB") < advice.index(str(tmp_path / "raft"))
