"""The order in which the kernel kills processes when memory runs out."""

import os
from pathlib import Path

import psutil

from raftctl.runner.health import checks
from raftctl.runner.task_directory import Launch
from statemachine.model.jobs.spec import HealthSpec


def score(process):
    return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text())


async def test_a_payload_and_its_sidecars_are_killed_before_their_supervisor(host):
    supervisor = (await host.abandon(["sleep", "600"], sidecars={"helper": ["sleep", "600"]})).parent()

    assert [score(child) for child in supervisor.children()] == [1000, 1000]
    assert score(supervisor) == score(psutil.Process())


async def test_a_health_command_is_killed_before_the_daemon(tmp_path):
    health = HealthSpec(command=("sh", "-c", "until grep -qx 1000 /proc/self/oom_score_adj; do :; done"), timeout=10)

    assert await checks.check_command(Launch("t", [], {}), dict(os.environ), tmp_path, health) is None
