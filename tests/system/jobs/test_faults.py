"""Pipelines and results, while nodes die."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from raftctl.cli.root import main
from raftctl.cli.support import following
from tests.system.harness import TIMEOUT, eventually
from tests.system.jobs import scenarios

pytestmark = pytest.mark.thorough
EXAMPLE = Path(__file__).parents[3] / "docs/examples/pipeline"


def test_a_three_stage_pipeline_runs_through_a_leader_kill(cluster, tmp_path):
    work, pipeline = tmp_path / "words", shutil.copytree(EXAMPLE, tmp_path / "example") / "pipeline.yaml"
    pipeline.write_text(pipeline.read_text().replace("/srv/words", str(work)))
    (work / "texts").mkdir(parents=True)
    texts = [random.Random(n).choices([f"wört{k}" for k in range(50)], k=2000) for n in range(40)]
    for n, words in enumerate(texts):
        (work / f"texts/{n}.txt").write_text(" ".join(words))
    os.mkfifo(slow := work / "texts/slow.txt")  # It holds the second stage until the leader is dead.
    cluster.form(3, "--cpu", "2", node_ttl="60s")
    leader, follower = cluster.leader(), cluster.followers()[0]

    applying = follower.spawn("apply", "-f", pipeline, "--wait")
    with follower.connect() as client:
        eventually(lambda: any(work.glob("counts-*")))
        assert [client.jobs.inspect(job).state for job in ("split", "report")] == ["succeeded", "pending"]
        leader.kill()
        assert cluster.leader() is not leader
        cluster.start(leader)
        slow.write_text("")

        said = applying.communicate(timeout=TIMEOUT)
        assert applying.returncode == 0, said
        assert [(task.attempt, task.state) for task in client.jobs.tasks()] == [(1, "succeeded")] * 14
    follower.run("job", "fetch", "report", tmp_path / "out")

    top = sorted(Counter(word for words in texts for word in words).items(), key=lambda pair: (-pair[1], pair[0]))[:20]
    assert scenarios.tree(tmp_path / "out") == {"0/top.txt": "".join(f"{times} {word}\n" for word, times in top)}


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
