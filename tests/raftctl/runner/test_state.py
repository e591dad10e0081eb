"""The state store and the claim file: which writes they refuse, and how damage to them is handled."""

import contextlib
import json
import sqlite3

import msgspec
from hypothesis import HealthCheck, example, given, settings, strategies as st

from raftctl.runner.state import StateStore
from raftctl.runner.supervisor import protocol
from raftctl.runner.task import final_report
from raftctl.runner.task_directory import Exit, FinalState, Launch, TaskDirectory
from statemachine.model.jobs.tasks import Report, TaskState
from tests.errors import raises_code
from tests.fuzzing import damaged

EXIT = msgspec.json.encode(Exit(42, 137, 1.5, 2.5, None, None, 1))
REST = msgspec.json.encode(FinalState({"stdout": 1, "stderr": 0}, 1, {"helper": 2}))
LAUNCH = msgspec.json.encode(Launch("t1", ["true"], {}, memory_limit=2**20, secret="secret", boot="boot"))
NESTED = b'{"x":' + b"[" * 1500


def test_a_task_that_was_forgotten_is_not_written_back_by_a_write_under_way(state_store):
    state_store.add({"t1": 0})
    state_store.note_read("t1")
    state_store.forget(["t1"])

    state_store.end(Report("t1", TaskState.SUCCEEDED), has_stdout=True, has_files=False)
    state_store.settle(["t1"], 1)
    state_store.flush()

    assert (state_store.row("t1"), state_store.unsettled(), state_store.count_retained()) == (None, [], 0)


def test_a_collected_task_keeps_its_final_report_when_it_is_added_again(state_store):
    state_store.add({"t1": 0})
    state_store.end(ending := Report("t1", TaskState.FAILED, exit_code=7), has_stdout=False, has_files=False)
    state_store.collect(["t1"], "because")

    state_store.add({"t1": 0})
    state_store.end(Report("t1", TaskState.LOST), has_stdout=False, has_files=False)

    assert state_store.row("t1") == (ending, "because")


def test_a_state_store_of_a_later_release_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasks.db")) as db:
        db.execute("PRAGMA user_version = 99")

    with raises_code("format_too_new", "format 99", "Upgrade"):
        StateStore(tmp_path / "tasks.db")


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(*(st.just(sample) | damaged(sample) for sample in (EXIT, REST, LAUNCH)))
@example(NESTED, NESTED, NESTED)
@example(EXIT, REST.replace(b"stdout", b"stdoux"), LAUNCH)
@example(EXIT.replace(b"137", b"1" * 20), REST, LAUNCH)
@example(json.dumps(json.loads(EXIT) | {"pid": 2**64 - 1}).encode(), REST, LAUNCH)
def test_a_damaged_claim_gives_an_ending_that_can_be_stored(tmp_path, exit_, rest, launch):
    lines = zip((b'{"pid": 41}', exit_, rest), protocol.CLAIM_LINES.values(), strict=True)
    (tmp_path / protocol.CLAIM).write_bytes(b"".join(line.ljust(size) for line, (_, size) in lines))
    (tmp_path / protocol.LAUNCH).write_bytes(launch)
    directory = TaskDirectory(tmp_path)

    ending = final_report(directory, None)

    assert msgspec.msgpack.decode(msgspec.msgpack.encode(ending), type=Report).state.is_final
    assert exit_ != EXIT or ending.exit_code == 137
    assert directory.final_state() is None or directory.final_state().sizes.keys() >= set(protocol.STREAMS)
