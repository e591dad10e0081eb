"""Nodes that are set up in unusual ways, or wrongly."""

import shutil
import socket
import subprocess

import pytest

from tests.system.containers.rigs import IMAGE, VOLATILE, containerd_of, fill_registry, finish, output, page, web, why
from tests.system.faults.disks import LoopDisk, mounting
from tests.system.faults.host import system
from tests.system.harness import RAFTCTL, eventually
from tests.system.services.rigs import apply, running

pytestmark = pytest.mark.thorough


def subnets(node):
    return node.json("network")["subnets"]


def test_nodes_without_root_or_containerd_get_no_container_and_still_publish_ports(cluster, hosts, layout, tmp_path):
    (tmp_path / "containerd").write_text(f'#!/bin/sh\ntouch {tmp_path}/used\nexec {shutil.which("containerd")} "$@"\n')
    (tmp_path / "containerd").chmod(0o755)
    manager = hosts.add("--release-dir", tmp_path)
    rootless = hosts.add(role="runner", through=("unshare", "--map-user=65534", "--map-group=65534"))
    bare = hosts.add(role="runner", through=("env", f"PATH={RAFTCTL.parent}"))
    fill_registry(manager, layout)
    assert (containerd_of(manager), output(*manager.prefix, "nft", "list", "ruleset")) == (None, "")
    assert not (VOLATILE / manager.id).exists()

    apply(manager, web(replicas=2, publish=8080), "--wait")

    assert (tmp_path / "used").exists()
    assert [task.node for task in running(manager)] == [manager.name] * 2
    for node, reason in ((rootless, "the daemon does not run as root"), (bare, "it lacks containerd")):
        assert page(manager, node, 8080) == "1"
        assert reason in node.run("status", "--wait", "30s").stdout
        apply(manager, {"name": node.name, "image": IMAGE, "constraints": {"node": node.name}})
        assert reason in why(manager, node.name)

    manager.stop("--kill-tasks")
    assert not (VOLATILE / manager.id).exists()
    assert output(*manager.prefix, "nft", "list", "ruleset") == ""


def test_a_stale_socket_is_the_reason_until_a_containerd_answers_there(cluster, hosts, layout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "sock"))
    node = hosts.add("--containerd", folder / "sock")
    fill_registry(node, layout)
    apply(node, {"name": "waits", "image": IMAGE})

    eventually(lambda: "nothing listens there" in why(node, "waits"))
    assert "nothing listens there" in node.run("status", code=1).stdout

    unused = '["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]'
    (folder / "config").write_text(f"version = 2\ndisabled_plugins = {unused}\n")
    places = [f"--{option}={folder}/{option}" for option in ("config", "root", "state")]
    with subprocess.Popen([*node.prefix, "containerd", *places, f"--address={folder}/sock"], env=cluster.env) as given:
        try:
            node.run("job", "wait", "waits")
            assert containerd_of(node) is None
        finally:
            given.kill()


def test_a_range_that_overlaps_a_route_or_runs_out_is_the_reason_until_it_is_mended(cluster, hosts, layout):
    system(*(host := hosts.add_host()).prefix, "ip", "route", "add", "10.210.7.0/24", "dev", "eth0")
    manager = hosts.add(host=host)
    fill_registry(manager, layout)
    apply(manager, {"name": "first", "image": IMAGE})
    eventually(lambda: "overlaps this host's route to 10.210.7.0/24" in why(manager, "first"))
    assert "overlaps" in manager.run("status", code=1).stdout

    manager.run("network", "--range", "10.99.0.0/23")
    manager.run("job", "wait", "first")
    second = hosts.add(role="runner")
    leased = eventually(lambda: len(found := subnets(manager)) == 2 and found)
    second.restart()
    third = hosts.add(role="runner")
    apply(manager, {"name": "last", "image": IMAGE, "constraints": {"node": third.name}})
    eventually(lambda: "all 2 subnets of 10.99.0.0/23 are assigned" in why(manager, "last"))
    assert subnets(manager) == leased == {"n1": "10.99.0.0/24", "n2": "10.99.1.0/24"}

    second.stop()
    manager.run("node", "rm", second.name)

    manager.run("job", "wait", "last")
    assert subnets(manager) == {"n1": "10.99.0.0/24", "n3": "10.99.1.0/24"}


def test_a_container_that_fills_the_disk_through_its_layer_is_stopped_and_the_space_comes_back(cluster, hosts, layout):
    with mounting(cluster) as mount:
        disk = mount(LoopDisk)
        fill_registry(manager := hosts.add(), layout)
        runner = hosts.add(role="runner", data_dir=disk.path / "node")
        there = {"constraints": {"node": runner.name}}

        task, _ = finish(manager, command="cat /dev/zero > /big; sleep 600", **there)

        assert "out of disk space" in task.reason
        assert finish(manager, command="echo room", **there)[1] == "room\n"
        runner.stop("--kill-tasks")
