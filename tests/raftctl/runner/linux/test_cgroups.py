"""Finding and writing cgroups, in trees of plain files laid out as the kernel documents them."""

import os
from pathlib import Path

import pytest

from raftctl.runner.linux.cgroups import Cgroups
from statemachine.model.jobs.spec import Limits

LIMITS = Limits(millicores=500, memory=2**26, processes=20)
UNIT, BESIDE = "raftctl.slice/raftctl.service", "raftctl.slice/raftctl"


class Tree:
    def __init__(self, root):
        self.top, self.proc = root / "cgroup fs", root / "proc"
        self.proc.mkdir()

    def group(self, path, controllers="cpu io memory pids", procs="", is_root=False):
        (group := self.top / path).mkdir(parents=True, exist_ok=True)
        files = {"controllers": controllers, "subtree_control": "", "procs": procs}
        for name, text in (files if is_root else files | {"type": "domain"}).items():
            (group / f"cgroup.{name}").write_text(text)
        return group

    def discover(self, membership, kind="cgroup2 cgroup2 rw,nsdelegate", root="/"):
        (self.proc / "cgroup").write_text(f"{membership}\n")
        top = str(self.top).replace(" ", r"\040")
        (self.proc / "mountinfo").write_text(f"35 24 0:30 {root} {top} rw,nosuid shared:9 - {kind}\n")
        return Cgroups.discover(self.proc)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)  # Whoever runs the test may write to the whole tree, as root may.
    return Tree(tmp_path)


@pytest.fixture
def enabled(monkeypatch):
    """Record each write to a `cgroup.subtree_control`. The kernel accumulates them, but a plain file does not."""
    writes, write = [], Path.write_text

    def noting(path, text):
        if path.name == "cgroup.subtree_control" and text:
            writes.append((path.parent, text))
        return write(path, text)

    monkeypatch.setattr(Path, "write_text", noting)
    return writes


def settings(group):
    return {path.name: path.read_text() for path in Path(group).iterdir()}


def test_under_v2_a_task_is_in_the_group_that_the_unit_makes_beside_its_own(tree, enabled):
    tree.group("raftctl.slice")
    parent = tree.group(BESIDE)
    found = tree.discover(f"0::/{UNIT}")

    found.create("t1", LIMITS)

    assert found.plan("t1", LIMITS) == ([str(parent / "raftctl-t1")], str(parent / "raftctl-t1/memory.events"), [])
    assert settings(parent / "raftctl-t1") == {"cpu.max": "50000 100000", "memory.max": "67108864", "pids.max": "20"}
    assert enabled == [(parent, "+cpu"), (parent, "+memory"), (parent, "+pids")]
    assert found.check().detail == "enforced, with cgroups v2"


def test_under_v2_root_enables_a_controller_from_the_top_down_and_forbids_swap(tree, enabled):
    tree.group("", procs="1\n", is_root=True)
    found = tree.discover("0::/user.slice/session-1.scope")
    assert not (tree.top / "raftctl").exists()
    parent = tree.group("raftctl", controllers="")
    (group := parent / "raftctl-t1").mkdir()
    (group / "memory.swap.max").write_text("max")

    found.create("t1", Limits(memory=2**26))

    assert enabled == [(tree.top, "+memory"), (parent, "+memory")]
    assert settings(group) == {"memory.max": "67108864", "memory.swap.max": "0"}


def test_under_v2_a_restart_still_finds_controllers_that_no_task_has_needed_yet(tree):
    tree.group("", procs="1\n", is_root=True)
    tree.group("raftctl", controllers="memory")

    assert tree.discover("0::/user.slice/session-1.scope").plan("t1", LIMITS).unenforced == []


def test_under_v2_a_controller_that_was_not_delegated_is_named(tree):
    tree.group("raftctl.slice", controllers="memory pids")
    tree.group(BESIDE, controllers="memory pids")

    found = tree.discover(f"0::/{UNIT}")

    assert found.plan("t1", LIMITS).unenforced == ["cpu"]
    assert found.check().detail.startswith("not enforced for cpu:")


@pytest.mark.parametrize("own", ["/", "/daemon"])
def test_under_v2_a_containers_top_that_holds_processes_is_not_used(tree, own):
    tree.group("", procs="1\n")

    assert tree.discover(f"0::{own}").plan("t1", LIMITS) == ([], None, ["cpu", "processes"])


def test_under_v2_a_container_is_in_its_tasks_group_although_a_v1_hierarchy_is_mounted_too(tree, tmp_path):
    tree.group("", is_root=True)
    found = tree.discover(f"1:net_cls:/\n0::/{UNIT}")
    with (tree.proc / "mountinfo").open("a") as mounts:
        mounts.write(f"36 24 0:31 / {tmp_path}/net_cls rw - cgroup net_cls rw,net_cls\n")

    nest = found.plan_container_cgroup("t1", LIMITS, "payload", tree.proc)

    assert (nest.path, nest.groups) == ("/raftctl/raftctl-t1", found.plan("t1", LIMITS).groups)


def test_a_daemon_that_may_not_use_cgroups_says_so_and_is_healthy(tree, monkeypatch):
    tree.group("", is_root=True)
    monkeypatch.setattr(os, "access", lambda *_: False)

    check = tree.discover(f"0::/{UNIT}").check()

    assert check.ok
    assert check.detail.startswith("not enforced for cpu, processes, and memory is enforced by watching")


def test_under_v1_a_task_is_a_child_of_the_daemons_group_also_in_a_container(tree):
    (own := tree.top / "inner").mkdir(parents=True)
    found = tree.discover("3:cpu,cpuacct:/docker/1/inner", "cgroup cgroup rw,cpu,cpuacct", root="/docker/1")

    found.create("t1", Limits(millicores=1))

    assert settings(own / "raftctl-t1") == {"cpu.cfs_period_us": "100000", "cpu.cfs_quota_us": "1000"}
    assert found.plan("t2", Limits()) == ([], None, [])


def test_under_v2_an_ordinary_user_makes_a_group_beside_its_own_where_that_is_delegated(tree, monkeypatch):
    manager = "user.slice/user-1000.slice/user@1000.service"
    tree.group("", is_root=True)
    tree.group("user.slice/user-1000.slice")
    delegated = tree.group(f"{manager}/app.slice", controllers="memory pids")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "access", lambda path, _: path.exists() and path.is_relative_to(tree.top / manager))

    in_scope = tree.discover(f"0::/{manager}/app.slice/run-1.scope").plan("t1", LIMITS)
    in_session = tree.discover("0::/user.slice/user-1000.slice/session-1.scope").plan("t1", LIMITS)

    assert (in_scope.groups, in_scope.unenforced) == ([str(delegated / "raftctl/raftctl-t1")], ["cpu"])
    assert (in_session.groups, in_session.unenforced) == ([], ["cpu", "processes"])


@pytest.mark.parametrize("limited", ["", "raftctl.slice", UNIT, BESIDE])
@pytest.mark.parametrize("memory_file", ["memory.max", "memory.high"])
def test_under_v2_the_lowest_limit_of_any_enclosing_group_caps_a_node(tree, limited, memory_file):
    for path in ("", "raftctl.slice", UNIT, BESIDE):
        (tree.group(path) / "cpu.max").write_text("max 100000\n")
        (tree.group(path) / "memory.max").write_text("max\n" if path else f"{2**32}\n")
    found = tree.discover(f"0::/{UNIT}")
    assert (found.cap("cpu", 8000), found.cap("memory", 2**40)) == (8000, 2**32)

    (tree.top / limited / "cpu.max").write_text("75000 50000\n")
    (tree.top / limited / memory_file).write_text(f"{2**29}\n")

    assert (found.cap("cpu", 8000), found.cap("memory", 2**40)) == (1500, 2**29)
    assert (found.cap("cpu", 1000), found.cap("memory", 2**20)) == (1000, 2**20)


def test_under_v1_a_memory_limit_that_a_container_cannot_see_caps_a_node(tree):
    tree.top.mkdir()
    (tree.top / "memory.limit_in_bytes").write_text(f"{2**63 - 4096}\n")
    (tree.top / "memory.stat").write_text(f"cache 1\nhierarchical_memory_limit {2**29}\nhierarchical_memsw_limit 7\n")

    found = tree.discover("4:memory:/pods/1", "cgroup cgroup rw,memory", root="/pods/1")

    assert found.cap("memory", 2**40) == 2**29
