"""`status`, `events`, the log, and what `--metrics` serves."""

import http.client
import json
import re
import signal
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.system.harness import eventually
from tests.system.nodes.helpers import undisturbed_tasks

MANUAL = Path(__file__).parents[3] / "docs/machines.md"


def fetch(node, path):
    address = urlsplit(node.check("metrics").detail.split()[-1]).netloc
    connection = http.client.HTTPConnection(address, timeout=30)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    finally:
        connection.close()


def families(node):
    status, text = fetch(node, "/metrics")
    assert status == 200
    return list(text_string_to_metric_families(text))


def scrape(node):
    """Each sample, by its name and then its labels' values."""
    samples = (sample for family in families(node) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def checks(document):
    return {check["name"]: (check["ok"], check["detail"]) for check in document["checks"]}


def test_status_on_a_runner_shows_the_cluster_and_then_the_node(manager, runner, gate):
    with undisturbed_tasks(manager, gate, runner):
        lines = [" ".join(line.split()) for line in runner.run("status").stdout.splitlines()]

    assert lines[0] == f"cluster {manager.address} answers"
    assert {"role runner", "tolerance 0 more of the managers may fail", "tasks ok 1 running"} <= set(lines)
    for pattern in (r"version \d+\.\d+.*", r"certificate ok expires .*, in 36\d days", r"disk ok [\d,]+ MiB free"):
        assert any(re.fullmatch(pattern, line) for line in lines), (pattern, lines)


def test_status_with_the_daemon_dead_dials_the_cluster_and_counts_the_tasks(manager, runner, gate):
    with undisturbed_tasks(manager, gate, runner):
        runner.kill()
        assert (runner.data_dir / "raftctl.sock").exists()

        found = checks(runner.json("status", code=1))

        runner.start()
    assert found["daemon"] == (False, "it is not running. Run `raftctl start`.")
    assert found["cluster"] == (True, f"{manager.address} answers")
    assert found["tasks"] == (True, "1 running")
    assert found["certificate"][0]


@pytest.mark.thorough
def test_a_runner_with_no_manager_is_unhealthy_until_one_is_back(manager, runner):
    assert fetch(runner, "/health") == (200, '{"healthy":true,"failing":[]}\n')

    manager.stop()

    assert checks(runner.json("status", code=1))["cluster"] == (
        False,
        f"cannot reach {manager.address}: nothing listens there",
    )
    status, body = fetch(runner, "/health")
    assert (status, json.loads(body)) == (503, {"healthy": False, "failing": ["cluster", "gateway"]})
    assert scrape(runner)["raftctl_has_gateway"] == 0

    manager.start()
    eventually(lambda: fetch(runner, "/health")[0] == 200)


def test_the_log_marks_each_step_of_a_runners_start(runner):
    for step in ("certificate", "connected to a gateway", "registered, and began a session", "changed state"):
        assert re.search(f" INFO .*{step}", runner.log()), step


def test_events_tell_the_clusters_history_in_order(manager, runner):
    events = runner.json("events")

    numbers, told = [e["number"] for e in events], [f"{e['kind']} {e['subject']} {e['message']}" for e in events]
    assert numbers == sorted(set(numbers))
    story = [
        f"node {manager.name} founded the cluster",
        f"election {manager.name} leads term",
        f"node {runner.name} joined as a runner",
        f"gateway {runner.name} is served by {manager.name}",
        f"node {runner.name} is ready",
    ]
    remaining = iter(told)
    assert all(any(line.startswith(step) for line in remaining) for step in story), told


@pytest.mark.parametrize("restart", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_following_events_misses_and_repeats_none(manager, runner, restart):
    with runner.spawn("events", "--follow", "--format", "json") as following:
        try:
            seen = [json.loads(following.stdout.readline())]
            if restart:
                manager.restart()
            with manager.connect() as client:
                client.nodes.cordon(runner.name)
                client.nodes.uncordon(runner.name)
                expected = [event.number for event in client.events()]
            while seen[-1]["number"] < expected[-1]:
                seen.append(json.loads(following.stdout.readline()))
        finally:
            following.send_signal(signal.SIGINT)

    assert [event["number"] for event in seen] == expected
    assert "was uncordoned" in [event["message"] for event in seen]


def test_metrics_count_nodes_tasks_and_commits_and_gain_no_series(manager, runner, gate):
    before = scrape(manager)

    with undisturbed_tasks(manager, gate, runner, runner, manager):
        during = eventually(lambda: (found := scrape(manager))["raftctl_tasks running"] == 3 and found)
        on_runner = scrape(runner)

    assert during.keys() == before.keys()
    assert during["raftctl_commit_seconds_count"] > before["raftctl_commit_seconds_count"]
    expected = {
        "raftctl_raft_is_leader": 1,
        "raftctl_raft_voters": 1,
        "raftctl_nodes manager ready": 1,
        "raftctl_nodes runner ready": 1,
        "raftctl_gateway_runners": 1,
        "raftctl_busiest_node_tasks": 2,
        "raftctl_local_tasks_running": 1,
    }
    assert during.items() >= expected.items()
    assert on_runner.items() >= {"raftctl_has_gateway": 1, "raftctl_local_tasks_running": 2}.items()
    assert fetch(manager, "/health")[0] == 200
    assert fetch(manager, "/nothing")[0] == 404


def test_the_manual_lists_every_metric(manager, runner):
    served = {family.name for node in (manager, runner) for family in families(node)}

    listed = {name.removesuffix("_total") for name in re.findall(r"`(raftctl_\w+)", MANUAL.read_text())}
    assert listed == {name for name in served if name.startswith("raftctl_") and not name.endswith("_created")}
