"""Pipelines and results, while nodes die."""

import pytest

from raftctl.cli.root import main
from raftctl.cli.support import following
from tests.system.harness import TIMEOUT
from tests.system.jobs import scenarios

pytestmark = pytest.mark.thorough


def test_a_three_stage_pipeline_runs_through_a_leader_kill(cluster, job_file, gate):
    pipeline = job_file(
        {"name": "split", "command": "seq 12 | split -d -a 1 -l 3", "outputs": ["x*"]},
        {
            "name": "count",
            "completions": 4,
            "inputs": [{"job": "split", "files": "x{slot}"}],
            "command": gate.command("tail -n 1 inputs/split/0/* > last"),
            "outputs": ["last"],
        },
        {"name": "report", "inputs": ["count"], "command": "cat inputs/count/*/last"},
    )
    cluster.form(3, "--cpu", "2", node_ttl="60s")
    leader, follower = cluster.leader(), cluster.followers()[0]

    applying = follower.spawn("apply", "-f", pipeline, "--wait")
    with follower.connect() as client:
        gate.await_runs()
        assert [client.jobs.inspect(job).state for job in ("split", "report")] == ["succeeded", "pending"]
        leader.kill()
        assert cluster.leader() is not leader
        cluster.start(leader)
        gate.open()

        said = applying.communicate(timeout=TIMEOUT)
        assert applying.returncode == 0, said
        assert [(task.attempt, task.state) for task in client.jobs.tasks()] == [(1, "succeeded")] * 6
    assert follower.run("job", "logs", "report").stdout.split() == ["3", "6", "9", "12"]


def test_every_result_is_collected_though_a_node_dies_for_good(cluster, tmp_path):
    figures = scenarios.collect_through_the_death_of_a_node(cluster, tmp_path, 80)

    assert 0 < figures["slots rerun"] <= 40


def test_a_fetch_that_is_whole_succeeds_though_its_node_dies_after_the_last_file(cluster, tmp_path, monkeypatch):
    node = cluster.add()
    node.run("run", "--name", "maker", "--output", "made", "--", "touch", "made")

    async def collect_and_die(*args, **kwargs):
        fetched = await following.collect(*args, **kwargs)
        node.kill()
        return fetched

    monkeypatch.setattr("raftctl.cli.commands.job.collect", collect_and_die)
    monkeypatch.setattr("sys.argv", ["raftctl", "-d", str(node.data_dir), "job", "fetch", "maker", f"{tmp_path}/out"])
    with pytest.raises(SystemExit) as ended:
        main()

    assert (ended.value.code, scenarios.tree(tmp_path / "out")) == (0, {"0/made": ""})
