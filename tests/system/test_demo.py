"""The demo ends well, and cleans up however it ends."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.harness import TIMEOUT, eventually

DEMO = Path(__file__).parents[2] / "docs/examples/demo.py"


@pytest.fixture
def demo(cluster):
    env = cluster.env | {"TMPDIR": str(cluster.root), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        [sys.executable, DEMO], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def assert_nothing_is_left(cluster):
    eventually(lambda: not cluster.processes.members(), timeout=20)
    assert list(cluster.root.iterdir()) == []


@pytest.mark.thorough
def test_the_demo_gets_the_right_answer(demo, cluster):
    output, _ = demo.communicate(timeout=2 * TIMEOUT)

    assert demo.returncode == 0, output
    assert "checksums match" in output
    assert_nothing_is_left(cluster)


def test_the_demo_cleans_up_after_ctrl_c(demo, cluster):
    assert any("-d ada bootstrap" in line for line in demo.stdout)

    demo.send_signal(signal.SIGINT)
    output, _ = demo.communicate(timeout=TIMEOUT)

    assert demo.returncode == 130, output
    assert_nothing_is_left(cluster)
