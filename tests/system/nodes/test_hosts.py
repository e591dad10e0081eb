"""Machines of their own, as network namespaces."""

import shlex
import subprocess
import sys

import pytest

from tests.system.faults.checks import assert_agreement, get, put
from tests.system.harness import eventually
from tests.system.nodes import forwarder
from tests.system.nodes.helpers import assert_runs_a_task, records
from tests.system.nodes.issuer import certificate_of

ROLES = "manager", "manager", "runner", "runner"


def bootstrap(cluster, host, *options):
    """Returns the node, and the join command that it printed."""
    node = cluster.node(prefix=host.prefix)
    printed = node.run("bootstrap", *options).stdout
    node.identify()
    cluster.nodes.append(node)
    return node, printed


def join(cluster, host, printed):
    node = cluster.node(prefix=host.prefix)
    program, *words = shlex.split(printed)
    assert program == "raftctl"
    node.run(*words)
    (cluster.nodes if node.identify().role == "manager" else cluster.runners).append(node)
    return node


def assert_five_nodes_share_a_job(cluster, gate):
    everyone = cluster.nodes + cluster.runners
    found = records(cluster.nodes[0])
    assert [(found[node.name].role, found[node.name].state) for node in everyone] == [
        (role, "ready") for role in ("manager", *ROLES)
    ]
    assert len(found) == 5

    job = cluster.nodes[-1].spawn("run", "--completions", 5, "--", *gate.command("echo $RAFTCTL_NODE"))
    gate.await_runs(5)
    gate.open()

    assert sorted(job.communicate()[0].split()) == sorted(found)
    assert job.returncode == 0
    for node in everyone:
        eventually(node.is_healthy)


@pytest.mark.thorough
@pytest.mark.parametrize("version", [4, 6], ids="IPv{}".format)
def test_five_hosts_on_default_options_form_a_cluster_and_run_a_job(cluster, network, gate, version):
    hosts = [network.add_host(version) for _ in range(5)]

    first, printed = bootstrap(cluster, hosts[0])
    join(cluster, hosts[1], printed)
    for host, role in zip(hosts[2:], ROLES[1:], strict=True):
        join(cluster, host, cluster.nodes[-1].run("invite", "--role", role).stdout)

    assert_five_nodes_share_a_job(cluster, gate)
    for host, node in zip(hosts, cluster.nodes + cluster.runners, strict=True):
        assert records(first)[node.name].address == host.at(7444)
        assert (host.ip in certificate_of(node).hosts) == (node in cluster.nodes)


@pytest.mark.thorough
@pytest.mark.parametrize("listen", [(), ("--listen", "127.0.0.1:7444")], ids=["firewalled", "bound to loopback"])
def test_five_hosts_form_a_cluster_through_a_forwarded_port(cluster, network, gate, listen):
    hidden, *hosts = (network.add_host() for _ in range(5))
    hidden.nft("table inet wall { chain in { type filter hook input priority 0; iifname eth0 tcp dport 7444 drop; }; }")
    command = *hidden.prefix, sys.executable, forwarder.__file__, hidden.ip, "9000", "127.0.0.1", "7444"
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE).stdout as said:
        assert said.readline() == b"listening\n"

    first, _ = bootstrap(cluster, hidden, *listen)
    for host, role in zip(hosts, ROLES, strict=True):
        join(cluster, host, first.run("invite", "--role", role).stdout.replace(first.address, hidden.at(9000)))

    assert_five_nodes_share_a_job(cluster, gate)
    assert [node.address for node in cluster.nodes[1:] + cluster.runners] == [host.at(7444) for host in hosts]

    for node in (first, cluster.runners[0]):
        node.stop()
        cluster.start(node)
    assert_runs_a_task(first, cluster.runners[0])


@pytest.mark.thorough
@pytest.mark.parametrize("managers", [1, 3])
def test_a_manager_that_restarts_with_another_ip_address_is_the_same_node(cluster, network, managers):
    moving = network.add_host()
    mover, _ = bootstrap(cluster, moving)
    for role in ["manager"] * (managers - 1) + ["runner"]:
        runner = join(cluster, network.add_host(), mover.run("invite", "--role", role).stdout)
    put(mover, "colour", "blue")
    before, former = {name: node.id for name, node in records(mover).items()}, moving.ip

    mover.stop()
    moving.move_to("192.0.2.99")
    cluster.start(mover)

    assert {name: node.id for name, node in records(mover).items()} == before
    eventually(lambda: records(mover)[mover.name].address == "192.0.2.99:7444")
    assert certificate_of(mover).hosts & {former, "192.0.2.99"} == {"192.0.2.99"}
    assert "it does not name 192.0.2.99" in mover.log()
    assert get(mover, "colour") == b"blue"
    assert_runs_a_task(mover, runner)
    assert_agreement(*cluster.nodes)


@pytest.mark.thorough
def test_managers_that_all_move_at_once_are_brought_together_by_a_join_with_no_code(cluster, network):
    hosts = network.add_host(), network.add_host()
    first, printed = bootstrap(cluster, hosts[0])
    second = join(cluster, hosts[1], printed)
    for node, host, ip in zip(cluster.nodes, hosts, ("192.0.2.98", "192.0.2.99"), strict=True):
        node.kill()
        host.move_to(ip)

    starting = first.spawn("start")
    second.run("join", hosts[0].at(7444))

    assert starting.wait() == 0
    eventually(lambda: all(node.identify() and node.is_healthy() for node in cluster.nodes))
    assert {node.address for node in records(first).values()} == {host.at(7444) for host in hosts}


def test_a_machine_with_no_address_fails_at_start_and_names_advertise(cluster, network):
    node = cluster.node(prefix=network.add_host(None).prefix)

    refusal = node.run("bootstrap", code=2).stderr

    assert "no address" in refusal
    assert "--advertise" in refusal
    assert not node.data_dir.exists()
