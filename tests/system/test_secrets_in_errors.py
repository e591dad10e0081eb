"""No key, token, join code or local variable appears in an error or a log."""

import base64
import json
import subprocess
import sys

import pytest

import statemachine as sm
from statemachine.kernel.redaction import redact
from statemachine.protocol.join_code import JoinCode
from tests.formats.releases import CREDENTIALS, RELEASES
from tests.system.harness import RAFTCTL

TEXT = (RELEASES[0] / CREDENTIALS).read_text()
KEY = json.loads(TEXT)["key"]
ENCODED = base64.b64encode(TEXT.encode()).decode()
CODE = JoinCode(bytes(20), bytes(range(16))).text()
SECRET_PARTS = KEY.splitlines()[1][-20:], ENCODED[-60:-20], CODE[40:60]

CRASHING_HOOK = """
import os, sys, threading
import statemachine as sm

app, crashes = sm.App("leaky"), threading.Semaphore(0)

def log_in(password):
    crashes.release()
    raise ValueError("no luck with " + os.environ["CODE"]) from KeyError(len(password))

@app.while_leader
def hook(leader):
    password = os.environ["PASSWORD"]
    log_in(password)

sm.enable_logging()
with sm.Replica.bootstrap(sys.argv[1], app, listen="127.0.0.1:0"):
    crashes.acquire(), crashes.acquire()
"""


def leaks(text):
    return [part for part in SECRET_PARTS if part in text]


@pytest.mark.parametrize(
    "arguments",
    [
        ("--credentials", TEXT, "status"),
        ("--credentials", ENCODED, "status"),
        ("--data-dir", TEXT, "status"),
        ("apply", "-f", KEY),
        ("join", "127.0.0.1:1", CODE),
        ("join", CODE),
        ("join", "127.0.0.1:1", f"--cod={CODE}"),
        (CODE,),
    ],
    ids=range(8),
)
def test_a_secret_in_the_wrong_place_on_the_command_line_is_not_repeated(cluster, arguments):
    env = cluster.env | {"RAFTCTL_DATA_DIR": str(cluster.root / "node")}

    done = subprocess.run([RAFTCTL, *arguments], env=env, capture_output=True, text=True, input="")

    assert done.returncode and "error" in done.stderr
    assert leaks(done.stdout + done.stderr) == []


@pytest.mark.parametrize(
    "mistake",
    [
        lambda _: sm.connect(credentials=TEXT),
        lambda _: sm.connect(credentials=ENCODED),
        lambda _: sm.connect(TEXT, timeout=0.1).status(),
        lambda path: sm.Replica.join(path, peer=CODE, code="127.0.0.1:1"),
    ],
    ids=range(4),
)
def test_a_secret_in_the_wrong_place_in_python_is_not_repeated(tmp_path, mistake):
    with pytest.raises(sm.Error) as caught:
        mistake(tmp_path)

    assert leaks(f"{caught.value} {caught.value!r}") == []


def test_a_crashed_hooks_traceback_shows_no_variables(cluster):
    (script := cluster.root / "leaky.py").write_text(CRASHING_HOOK)
    env = cluster.env | {"PASSWORD": "hunter2", "CODE": CODE}
    command = [sys.executable, script, cluster.root / "node"]

    log = subprocess.run(command, env=env, capture_output=True, text=True).stderr

    assert "log_in(password)" in log and "ValueError: no luck" in log
    assert "hunter2" not in log and leaks(log) == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"a {KEY.strip()} b", "a [private key] b"),
        (f"a {KEY[:60]}", "a [private key]"),
        (f"a {CODE.upper()[:50]} b", "a [join code] b"),
        ("Bearer eyJhbGciOiJFUzI1NiJ9.eyJpc3MiOiJ4In0.c2ln b", "Bearer [token] b"),
        ("the job rc1-nightly of release rc2-a", "the job rc1-nightly of release rc2-a"),
    ],
    ids=range(5),
)
def test_only_the_secret_is_taken_out_of_a_message(text, shown):
    assert redact(text) == shown
