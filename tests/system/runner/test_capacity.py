"""What a node offers and enforces, inside real cgroups and without any."""

import json
import os
import secrets
import sys
from pathlib import Path

import pytest

from raftctl.runner.linux import cgroups
from statemachine.model.jobs.spec import Limits
from tests.system.faults.host import require_root_and
from tests.system.harness import eventually

MIB = 2**20
WITHOUT_CGROUPS = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"', "sh"


class Enclosure:
    """Cgroups with limits. A command with `prefix` runs in groups inside them, which have no limits of their own."""

    def __init__(self, limits):
        self._cgroups, self._name = cgroups.Cgroups.discover(), f"test-{secrets.token_hex(4)}"
        planned = self._cgroups.plan(self._name, limits)
        if planned.unenforced or not planned.oom_counter:
            pytest.skip("needs the cpu and memory cgroup controllers")
        self.groups = planned.groups
        self._cgroups.create(self._name, limits)
        for group in self.groups:
            Path(group, "inner").mkdir()
        moves = "".join(f"echo $$ > {group}/inner/cgroup.procs && " for group in self.groups)
        self.prefix = "sh", "-c", f'{moves}exec "$@"', "sh"

    def change(self, limits):
        self._cgroups.create(self._name, limits)


@pytest.fixture
def enclosure(cluster):
    require_root_and()
    yield (made := Enclosure(Limits(millicores=900, memory=512 * MIB)))
    cluster.close()
    eventually(lambda: cgroups.remove(made.groups) or not any(Path(group).exists() for group in made.groups))


def offered(node):
    with node.connect() as client:
        [found] = client.nodes.list()
    return found.cpu, found.memory


@pytest.mark.thorough
def test_a_node_offers_what_its_cgroups_allow_and_follows_a_change(cluster, enclosure):
    node = cluster.add(prefix=enclosure.prefix)
    assert offered(node) == (0.9, 512 * MIB)

    enclosure.change(Limits(millicores=700, memory=400 * MIB))

    eventually(lambda: offered(node) == (0.7, 400 * MIB))
    assert node.is_healthy()


def test_a_node_offers_what_it_is_told_to_and_a_task_may_state_more_cpu_than_the_cgroup_has(cluster, enclosure):
    node = cluster.add("--cpu", "4", "--memory", "2GiB", prefix=enclosure.prefix)

    assert offered(node) == (4, 2048 * MIB)
    assert node.run("run", "--cpu", "2", "--", "echo", "ran").stdout == "ran\n"


def test_a_node_offers_only_the_cores_that_it_may_run_on(cluster):
    node = cluster.add(prefix=("taskset", "--cpu-list", min(os.sched_getaffinity(0))))

    assert offered(node)[0] == 1


@pytest.mark.thorough
def test_without_cgroups_memory_is_enforced_and_run_and_apply_name_what_is_not(cluster):
    require_root_and("unshare")
    node = cluster.add(prefix=WITHOUT_CGROUPS)
    hog = sys.executable, "-IS", "-c", f"import time; held = b'x' * {200 * MIB}; time.sleep(20)"
    file = json.dumps({"name": "limited", "command": "true", "resources": {"processes": 9}})

    killed = node.run("run", "--memory", "32MiB", "--", *hog, code=1).stderr
    assert ("out of memory" in killed, "warning" in killed) == (True, False)

    for limit, done in (
        ("cpu", node.run("run", "--cpu", "0.5", "--", "true")),
        ("cpu", node.run("run", "--detach", "--cpu", "0.5", "--", "true")),
        ("processes", node.run("plan", "-f", "-", input=file)),
        ("processes", node.run("apply", "-f", "-", input=file)),
    ):
        assert [word for word in ("warning", limit, node.name) if word not in done.stderr] == []
