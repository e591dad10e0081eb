"""The docs' snippets and examples run as they are written, and pass strict mypy."""

import contextlib
import importlib
import json
import re
import runpy
import socket
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest

import statemachine as sm
from statemachine.testing import LocalCluster
from tests.system.harness import TIMEOUT, eventually

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs/examples"
PAGES = {"readme": "README.md", "tour": "docs/python.md"}


@pytest.fixture
def env(shared, node):
    return shared.env | {"RAFTCTL_DATA_DIR": str(node.data_dir)}


@pytest.fixture
def start(env, tmp_path):
    """Starts Python with these arguments, and kills it when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            options = {"env": env, "cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, **options}
            process = stack.enter_context(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
            stack.callback(process.terminate)
            return process

        yield start


def script_of(page, directory):
    path = directory / f"{page}.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / PAGES[page]).read_text(), re.DOTALL)))
    return path


@pytest.mark.parametrize(("page", "words"), [("readme", "succeeded"), ("tour", "no longer")])
@pytest.mark.thorough
def test_a_pages_snippets_run(start, tmp_path, page, words):
    process = start(script_of(page, tmp_path))

    assert words in process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0


def test_snippets_and_examples_pass_strict_mypy_which_sees_a_wrong_argument(tmp_path):
    wrong = tmp_path / "wrong.py"
    wrong.write_text(
        "import statemachine as sm\nfrom bank import Account, app, deposit\n"
        "sm.Replica.open('a', app).call(deposit, 'ada', '5')\n"
        "Account().balance = 1\n"
        "sm.connect().kv.put('k', 1)\n"
    )
    files = [
        wrong,
        *(script_of(page, tmp_path) for page in PAGES),
        *EXAMPLES.glob("*.py"),
        *EXAMPLES.glob("reservations/*.py"),
    ]

    checked = subprocess.run([sys.executable, "-m", "mypy", *files], cwd=ROOT, capture_output=True, text=True)

    assert re.findall(r"(\w+\.py:\d+): error", checked.stdout) == [f"wrong.py:{n}" for n in (3, 4, 5)], checked.stdout


@pytest.mark.thorough
def test_one_worker_schedules_and_another_takes_over_when_it_is_killed(start, shared):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--preload", "--workers", 2, "--worker-class", "uvicorn_worker.UvicornWorker", "--chdir", EXAMPLES
        bind = "--bind", f"fd://{listener.fileno()}"
        master = start("-m", "gunicorn", "one_scheduler:api", *options, *bind, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/scheduler"

    def scheduler():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=TIMEOUT) as response:
            return json.load(response)

    first = psutil.Process(eventually(scheduler))
    assert first.ppid() == master.pid
    first.kill()

    eventually(lambda: scheduler() != first.pid)
    assert psutil.Process(scheduler()).ppid() == master.pid


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["bank.py"], "BANK_SECRET="), (["pipeline/words.py", "fetch"], "raftctl apply -f pipeline.yaml")],
)
def test_an_example_that_is_not_set_up_says_how(arguments, words):
    done = subprocess.run([sys.executable, *arguments], cwd=EXAMPLES, env={}, capture_output=True, text=True)

    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_fenced_writers_lose_no_update_and_a_stale_token_is_refused(start, tmp_path):
    writers = [start(EXAMPLES / "fenced_writer.py", "counter.db") for _ in range(3)]

    assert sorted(int(writer.communicate(timeout=TIMEOUT)[0]) for writer in writers) == [1, 2, 3]
    example = runpy.run_path(EXAMPLES / "fenced_writer.py")
    with contextlib.closing(sqlite3.connect(tmp_path / "counter.db")) as database, pytest.raises(example["Stale"]):
        example["Counter"](database).read(1)


def test_watched_configuration_follows_the_cluster(start, cluster):
    node = cluster.add()
    watcher = start(EXAMPLES / "watched_config.py", env=cluster.env | {"RAFTCTL_DATA_DIR": str(node.data_dir)})
    assert watcher.stdout.readline() == "The rate starts at 10\n"

    with node.connect() as client:
        client.kv.put("config/rate", "20")
        assert watcher.stdout.readline() == "config/rate is 20\n"
        client.kv.delete("config/rate")
        assert watcher.stdout.readline() == "config/rate was deleted\n"


@pytest.mark.thorough
def test_three_banks_share_one_balance(start, cluster):
    peers = ",".join(cluster.node().listen.replace(":0", ":7451") for _ in range(3))
    options = {"env": cluster.env | {"BANK_SECRET": "0123456789abcdef" * 2}, "stdin": subprocess.PIPE}
    banks = [start(EXAMPLES / "bank.py", name, peers, **options) for name in "abc"]
    answers = []

    for bank, amount in zip(banks, (5, 2, -8), strict=True):
        assert bank.stdout.readline() == "Type an amount to deposit.\n"
        print(amount, file=bank.stdin, flush=True)
        answers.append(bank.stdout.readline().strip())

    assert answers == ["The balance is 5", "The balance is 7", "Refused: insufficient funds"]


@pytest.mark.thorough
def test_work_that_is_not_finished_in_time_goes_back_into_the_queue(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    queue = importlib.import_module("work_queue")

    with LocalCluster(queue.app) as local:
        node = local.followers[0]
        for text in ("first", "second"):
            node.call(queue.push, text)
        slow, quick = node.call(queue.take, 30), node.call(queue.take, 30)
        node.call(queue.finish, *quick)
        assert node.call(queue.take, 30) is None

        local.crash(local.leader)
        local.advance(35)

        assert node.call(queue.take, 30)[1].text == "first"
        with pytest.raises(sm.Rejected, match="too late"):
            node.call(queue.finish, *slow)
