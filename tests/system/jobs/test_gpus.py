"""Two nodes with two stand-in GPUs each. A task locks a file for each of its GPUs, so sharing one makes it fail."""

import sys

import pytest

import statemachine as sm
from tests.raftctl.runner.devices.stand_in import install, listing, uuid
from tests.system.harness import Cluster, eventually

pytestmark = pytest.mark.thorough

USE_GPU = """
import fcntl, os, pathlib, signal, sys, time
folder, name = pathlib.Path(sys.argv[1]), sys.argv[2]
if name == "stubborn":
    signal.signal(signal.SIGTERM, lambda *_: (folder / "signalled").touch())
gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
locks = [open(folder / f"{os.environ['RAFTCTL_NODE']}-{gpu}", "w") for gpu in gpus]
for lock in locks:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
with open(folder / "started", "a") as log:
    print(name, file=log)
while not ((folder / f"end-{name}").exists() or (folder / "end").exists()):
    time.sleep(0.02)
print(name)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("gpus")) as made:
        made.env["PATH"] += f":{install(made.root / 'bin', listing(3))}"
        made.env["CUDA_VISIBLE_DEVICES"] = "0,1"
        made.add("--node-ttl", "2s", "--cpu", "1")
        made.add_runner("--cpu", "1", "--gpus", "0,2", "--resource", "licence=3")
        yield made


@pytest.fixture
def manager(pair):
    return pair.nodes[0]


@pytest.fixture
def runner(pair):
    return pair.runners[0]


def use_gpu(folder, name):
    return [sys.executable, "-ISc", USE_GPU, str(folder), name]


def started(folder):
    return (folder / "started").read_text().split() if (folder / "started").exists() else []


def test_a_task_sees_its_own_gpus_and_one_that_asked_for_none_sees_none(manager, runner):
    show = "--", "sh", "-c", 'echo "[${CUDA_VISIBLE_DEVICES-unset}] $RAFTCTL_GPUS"'

    both = manager.run("run", "--name", "both", "--gpus", "2", "--resource", "licence=3", *show)

    assert both.stdout == f"[{uuid(0)},{uuid(2)}] 0,2\n"
    assert manager.run("run", *show).stdout == "[] \n"
    assert [task["gpus"] for task in manager.json("task", "ls", "both")] == [["0", "2"]]
    assert [node["free_gpus"] for node in manager.json("node", "ls")] == [["0", "1"], ["0", "2"]]
    assert "2/2 GPUs, 3/3 licence" in manager.run("node", "ls").stdout


def test_map_takes_gpus_and_a_priority(manager):
    def visible(_):
        return __import__("os").environ["CUDA_VISIBLE_DEVICES"]

    with manager.connect() as client:
        assert set(client.map(visible, range(2), resources={"gpus": 1}, priority=3)) <= set(map(uuid, range(3)))


def test_a_sweep_survives_a_restart_and_is_overtaken_without_sharing_a_gpu(manager, runner, tmp_path):
    rows = [f"r{number}" for number in range(10)]
    (tmp_path / "grid.csv").write_bytes(("\ufeffName;Rate\r\n" + "".join(f"{row};0,5\r\n" for row in rows)).encode())
    submit = "run", "--detach", "--gpus", "1", "--name"
    manager.run(*submit, "sweep", "--each-row", tmp_path / "grid.csv", "--", *use_gpu(tmp_path, "{name}"))
    eventually(lambda: len(started(tmp_path)) == 4)

    runner.kill()
    runner.start()
    manager.restart()
    manager.run(*submit, "urgent", "--priority", "10", "--", *use_gpu(tmp_path, "urgent"))
    assert "behind job urgent" in manager.run("job", "why", "sweep").stdout
    assert [node["free_gpus"] for node in manager.json("node", "ls")] == [[], []]
    (tmp_path / "end-r0").touch()
    eventually(lambda: len(started(tmp_path)) == 5)
    (tmp_path / "end").touch()

    with manager.connect() as client:
        assert [client.jobs.wait(name).state for name in ("sweep", "urgent")] == ["succeeded"] * 2
        devices = {(task.node, *task.gpus) for task in client.jobs.tasks("sweep")}
    assert started(tmp_path)[4] == "urgent"
    assert sorted(started(tmp_path)) == [*rows, "urgent"]
    assert devices == {(manager.name, "0"), (manager.name, "1"), (runner.name, "0"), (runner.name, "2")}


def test_a_lost_tasks_gpus_are_not_used_until_its_processes_are_gone(manager, runner, tmp_path):
    both = {"resources": {"gpus": 2}, "constraints": {"node": runner.name}}
    patient = {"lost_after": 0, "on_lost": "fail", "stop": {"grace": "10m"}}
    with manager.connect() as client:
        client.jobs.submit(sm.Job(name="lost", command=use_gpu(tmp_path, "stubborn"), **both, **patient))
        eventually(lambda: started(tmp_path))
        runner.kill()
        eventually(lambda: client.jobs.inspect("lost").state == "failed")
        client.jobs.submit(sm.Job(name="next", command=use_gpu(tmp_path, "next"), **both))

        runner.start()
        eventually(lambda: "waits for the last holder" in runner.log() and (tmp_path / "signalled").exists())
        assert started(tmp_path) == ["stubborn"]
        (tmp_path / "end").touch()

        assert client.jobs.wait("next").state == "succeeded"
