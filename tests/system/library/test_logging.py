"""Warnings and errors reach the standard `logging` module by default."""

import logging
import subprocess
import sys

import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import LOOPBACK

CODE = "rc1-" + "a" * 60

CRASHING = """
import sys, threading
import statemachine as sm
if sys.argv[3] == "loguru":
    sm.enable_logging()
runs, restarted = [], threading.Event()
def hook():
    runs.append(None)
    if len(runs) == 1:
        raise ValueError("no " + "luck")
    restarted.set()
with sm.connect(sys.argv[1]) as cluster, cluster.elect(sys.argv[2], hook):
    restarted.wait()
"""


def test_a_crashing_hook_is_an_error_with_its_traceback_and_no_secret(tmp_path, caplog):
    app = sm.App("crashing")

    @app.while_leader
    def broken_hook():
        password = "".join(["hunter", "2"])
        raise ValueError(f"{CODE} {{braces}} 100%s", len(password))

    with caplog.at_level(logging.DEBUG, "statemachine"), sm.Replica.bootstrap(tmp_path / "a", app, listen=LOOPBACK):
        eventually(lambda: "ValueError" in caplog.text)

    records = [record for record in caplog.records if record.name == "statemachine"]
    assert {record.levelname for record in records} == {"ERROR"}
    assert all(part in records[0].getMessage() for part in ("broken_hook", "test_logging.py", "{braces} 100%s"))
    assert CODE not in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.thorough
def test_a_replica_that_stops_is_an_error(replicas, caplog):
    first, _, last = replicas.three()

    first.nodes.remove(last.name)

    eventually(lambda: any(each.levelname == "ERROR" and "removed" in each.getMessage() for each in caplog.records))


@pytest.mark.parametrize("mode", ["default", "loguru"])
def test_a_crash_is_printed_once_and_only_enable_logging_prints_more(node, key, mode):
    command = [sys.executable, "-c", CRASHING, node.data_dir, key, mode]

    errors = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True).stderr

    assert errors.count("ValueError: no luck") == 1
    assert ("INFO" in errors) == (mode == "loguru")
