"""`top`, the nodes' use, `job export` and `uses`, on real daemons."""

import re
import signal
import sys

import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually
from tests.system.services.rigs import apply, free_port, web
from tests.system.terminal import Terminal

pytestmark = pytest.mark.thorough


def test_node_ls_shows_the_use_and_the_labels_of_every_node(manager, client):
    def sampled():
        found = client.nodes.list(usage=True)
        return all(node.usage for node in found) and found

    for node in eventually(sampled):
        assert 0 <= node.usage.cpu <= node.usage.cores
        assert 0 < node.usage.memory < node.usage.total_memory
    eventually(lambda: re.search(r"\d\.\d/\d+ +[\d./]+GiB +zone=east", manager.run("node", "ls").stdout))


def test_top_prints_once_off_a_terminal_and_on_one_follows_the_cluster_and_escapes_users_text(manager, client):
    client.jobs.submit(sm.Job(name="huge", command=["true"], resources={"cpu": 9999}))
    assert "Job huge cannot be placed" in manager.run("top").stdout

    with Terminal(manager, "top", "--interval", "100ms", columns=200) as terminal:
        assert "Job huge cannot be placed" in terminal.read("cannot be placed")
        client.jobs.apply(sm.Job(name="loop", kind="service", command=["\x1b]0;title\x07[/bold]"]))
        assert r"\x1b]0;title\x07[/bold]" in terminal.read("[/bold]")
        client.jobs.submit(sm.Job(name="later", command=["false"]))
        assert "Z  later " in terminal.read("Z  later ")  # A recent failure begins with its time.
        terminal.signal(signal.SIGINT)
        terminal.read()
        assert b"\x1b]0" not in terminal.raw
        assert b"\x1b[?1049l" in terminal.raw, "it leaves the alternate screen"


def test_an_export_applies_as_unchanged_and_only_an_admin_sees_a_webhook(manager, client, pair):
    url = "http://127.0.0.1:1/private"
    client.jobs.apply(
        sm.Job(name="hook", command=["echo"], each=["a", "b"], schedule="@yearly", notify=[{"webhook": url}])
    )

    exported = manager.run("job", "export", "hook").stdout
    assert [each["action"] for each in manager.json("plan", "-f", "-", input=exported)["jobs"]] == ["none"]
    with manager.as_user("operator").connect() as operator:
        hidden = operator.jobs.export("hook")
    assert url in exported
    assert url not in hidden.text + client.jobs.export("hook", webhooks=False).text
    manager.fails("invalid", "plan", "-f", "-", input=hidden.text, naming=["webhook"], exit_code=2)
    pair[1].fails("not_on_this_runner", "job", "export", "hook")


def test_a_task_reaches_a_service_that_it_uses_on_another_node(manager, client, pair):
    apply(manager, web(publish=free_port(), constraints={"node": manager.name}), "--wait")
    get = "import os, urllib.request as r; print(r.urlopen('http://' + os.environ['RAFTCTL_SERVICE_WEB_HTTP']).status)"
    where = {"node": pair[1].name}
    client.jobs.submit(
        sm.Job(name="user", command=[sys.executable, "-c", get], uses=["web"], constraints=where, retries=3)
    )

    assert client.jobs.wait("user", TIMEOUT).state == "succeeded"
    assert manager.run("job", "logs", "user").stdout == "200\n"
