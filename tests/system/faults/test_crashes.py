"""Managers that are killed, frozen or lose power while clients write."""

import os

import pytest

from tests.system.faults import trials
from tests.system.faults.disks import LoopDisk


@pytest.mark.thorough
def test_history_is_linearizable_through_kills_and_pauses(cluster):
    figures = trials.kills_and_pauses(cluster, rounds=4, seed=1)

    assert figures["terms"] >= 1


@pytest.mark.thorough
def test_power_loss_of_every_manager_loses_no_acknowledged_write(cluster, mount):
    figures = trials.power_losses(cluster, mount, rounds=1, seed=1)

    assert figures["acknowledged writes checked"] >= 60


def test_cutting_the_power_drops_exactly_what_was_not_synced(mount):
    disk = mount(LoopDisk)
    with open(disk.path / "file", "wb", buffering=0) as file:
        file.write(b"synced")
        os.fsync(file.fileno())
        file.write(b", and not synced")

    disk.cut_power()
    disk.restore_power()

    assert (disk.path / "file").read_bytes() == b"synced"
