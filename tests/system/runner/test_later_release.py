"""A daemon refuses the files that a later release has left, as after a downgrade."""

import contextlib
import json
import sqlite3

import pytest

from tests.system.harness import is_alive
from tests.system.runner.helpers import ended, started, submit

pytestmark = pytest.mark.thorough


def raise_version(path):
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        path.write_text(json.dumps({"version" if path.name == "launch" else "format": 2}))


@pytest.mark.parametrize("file", ["layout.json", "options.json", "app.json", "tasks.db", "tasks/{}/launch"])
def test_it_refuses_to_start_and_leaves_the_file_and_the_tasks_for_that_release(jobs, runner, gate, file):
    [task] = started(jobs, name := submit(jobs, gate.command("exit 7")))
    runner.stop()
    path = runner.data_dir / file.format(task.id)
    usual = path.read_bytes() if path.exists() else None
    raise_version(path)
    later = path.read_bytes()

    refusal = runner.run("start", code=1).stderr

    assert "has format 2" in refusal and "Upgrade raftctl" in refusal
    assert (path.read_bytes(), is_alive(task.pid)) == (later, True)
    path.write_bytes(usual) if usual else path.unlink()
    runner.start()
    gate.open()
    assert (ended(jobs, name).exit_code, len(gate.runs())) == (7, 1)
