"""Real daemons are upgraded one at a time, to a release with a new version of a command."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import statemachine as sm
from tests.formats.next_release import second_put
from tests.formats.releases import HERE
from tests.system.harness import TIMEOUT, eventually

NEW_PUT = sm.App("raftctl.kv").command(version=2)(second_put.put)


def count_up(client, done):
    """Each write depends on the one before, so none is lost or made twice."""
    count = revision = 0
    while not done.is_set():
        revision = client.kv.put("count", str(count := count + 1), if_revision=revision)
    return count


@pytest.mark.thorough
def test_a_new_version_of_a_command_waits_for_the_last_manager_and_nothing_is_interrupted(cluster, tmp_path):
    first, *_ = cluster.form(3).nodes
    runner = cluster.add_runner()
    first.run("user", "add", "writer", "--role", "writer", "--output", tmp_path / "user.json")
    first.run("run", "--detach", "--name", "long", "--node", first.name, "--", "sleep", "600")
    pid = eventually(lambda: first.json("task", "ls")[0]["pid"])
    done = threading.Event()

    with sm.connect(credentials=tmp_path / "user.json", timeout=TIMEOUT) as client, ThreadPoolExecutor() as pool:
        counting = pool.submit(count_up, client, done)
        try:
            for node in cluster.nodes:
                with first.connect() as owner, pytest.raises(sm.Conflict, match=r"not have the command .*put@2"):
                    owner.call(NEW_PUT, "new", b"ab", 2)
                node.stop()
                node.env["PYTHONPATH"] = str(HERE / "next_release")
                cluster.start(node)
        finally:
            done.set()
        assert counting.result() == int(client.kv.get("count").value)

    first.await_links()
    with first.connect() as owner:
        owner.call(NEW_PUT, "new", b"ab", 2)
        assert owner.check().consistent
        assert [node.version.endswith(".next") for node in owner.nodes.list()] == [True, True, True, False]
        assert [(task.state, task.pid) for task in owner.jobs.tasks("long")] == [("running", pid)]
    assert runner.run("kv", "get", "new").stdout == "abab"
    assert first.run("run", "--node", runner.name, "--", "echo", "old runner").stdout == "old runner\n"

    first.stop()
    del first.env["PYTHONPATH"]
    assert "raftctl.kv.put@2" in first.run("start", code=1).stderr
