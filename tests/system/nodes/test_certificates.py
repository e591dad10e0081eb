"""A node's certificate, key and CA file: reused, made again, and renewed."""

import socket
import ssl
from datetime import timedelta

import pytest

from statemachine.node.certificates import RENEW_BEFORE
from tests.system.faults.bad_connections import dial_tls
from tests.system.harness import eventually
from tests.system.nodes.helpers import assert_runs_a_task, records, undisturbed_tasks
from tests.system.nodes.issuer import DAY, Certifier, certificate_of
from transports import certificates

FILES = "node.crt", "node.key", "ca.crt"
OTHER_ROLE = {"manager": "runner", "runner": "manager"}


def content(make):
    return lambda path, node, certifier: path.write_bytes(make(path.read_bytes(), node, certifier))


def issued(**differences):
    return content(lambda _, node, certifier: certifier.like(node, **differences))


def deleted(path, *_):
    path.unlink()


def unreadable(path, *_):
    """Make a file unreadable, even to root, whom permissions do not stop."""
    path.unlink()
    path.symlink_to(path.name)


emptied = content(lambda *_: b"")
garbled = content(lambda *_: bytes(range(256)))
cut_short = content(lambda old, *_: old[: len(old) // 2])
another_key = content(lambda *_: certificates.new_key())
another_ca = content(lambda *_: Certifier.of_another_cluster().authority.certificate)
from_another_ca = content(lambda _, node, __: Certifier.of_another_cluster().like(node))
for_another_role = content(
    lambda _, node, certifier: certifier.like(node, role=OTHER_ROLE[certificate_of(node).identity.role])
)


def ways(quick, table):
    return [
        pytest.param(*way, id=name, marks=() if name == quick else pytest.mark.thorough) for name, way in table.items()
    ]


def shown_by(node):
    with dial_tls(node) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True)).encode()


def test_untouched_files_are_the_same_after_a_restart_and_name_only_a_managers_host(either):
    before = {name: (either.data_dir / name).read_bytes() for name in FILES}

    log = either.restart()

    assert {name: (either.data_dir / name).read_bytes() for name in FILES} == before
    assert "reusing the certificate" in log
    assert shown_by(either) == before["node.crt"]
    names, certificate = {either.address.rpartition(":")[0], socket.gethostname().lower()}, certificate_of(either)
    assert names & certificate.hosts == (names if certificate.identity.role == "manager" else set())


@pytest.mark.parametrize(
    ("spoil", "check"),
    ways(
        "expired",
        {
            "deleted": (deleted, "it is not readable"),
            "unreadable": (unreadable, "it is not readable"),
            "emptied": (emptied, "it does not hold a certificate"),
            "garbled": (garbled, "it does not hold a certificate"),
            "cut short": (cut_short, "it does not hold a certificate"),
            "from another CA": (from_another_ca, "it does not chain to the cluster's CA"),
            "for another key": (issued(key=certificates.new_key()), "it does not match node.key"),
            "for another role": (for_another_role, "it was made for another role"),
            "for localhost": (issued(hosts=["localhost"]), "it does not name "),
            "about to expire": (issued(expires=DAY), "its expiry is near"),
            "expired": (issued(begins=-400 * DAY, expires=-DAY), "it has expired"),
            "from the future": (issued(begins=DAY), "it is not valid yet"),
        },
    ),
)
def test_a_spoilt_certificate_is_made_again_and_the_log_names_the_check(either, certifier, spoil, check):
    before = certificate_of(either)
    spoil(either.data_dir / "node.crt", either, certifier)
    seen = len(either.log())

    either.restart()

    line = eventually(lambda: [line for line in either.log()[seen:].splitlines() if "made a new certificate" in line])
    assert check in line[0]
    after = certificate_of(either)
    assert (after.identity, after.hosts) == (before.identity, before.hosts)
    assert after.expires > before.begins + 365 * DAY - timedelta(seconds=1)
    assert shown_by(either) == after.pem
    eventually(either.is_healthy)


@pytest.mark.parametrize(
    ("spoil", "check"),
    ways(
        None,
        {
            "deleted": (deleted, "it is not readable"),
            "unreadable": (unreadable, "it is not readable"),
            "garbled": (garbled, "it is not the cluster's CA"),
            "another CA": (another_ca, "it is not the cluster's CA"),
        },
    ),
)
def test_a_spoilt_ca_file_is_written_again_and_the_log_names_the_check(either, spoil, check):
    path = either.data_dir / "ca.crt"
    before = path.read_bytes()
    spoil(path, either, None)

    log = either.restart()

    assert [line for line in log.splitlines() if "wrote the CA's certificate again" in line and check in line]
    assert path.read_bytes() == before
    eventually(either.is_healthy)


@pytest.mark.thorough
def test_a_node_with_a_spoilt_key_says_what_to_do_and_starts_once_it_is_back(either):
    path = either.data_dir / "node.key"
    copy = path.read_bytes()
    either.stop()

    for spoil, check in [
        (deleted, "it is not readable"),
        (unreadable, "it is not readable"),
        (emptied, "it does not hold an elliptic-curve key"),
        (cut_short, "it does not hold an elliptic-curve key"),
        (another_key, "it is not the key by which the cluster knows this node"),
    ]:
        spoil(path, either, None)
        refusal = either.run("start", code=None)
        path.unlink(missing_ok=True)
        path.write_bytes(copy)

        assert refusal.returncode == 1
        assert f"cannot use {path}: {check}" in refusal.stderr
        assert f"Put it back from a copy. Or run `raftctl node rm {either.name}`" in refusal.stderr
        assert check in either.log().splitlines()[-1]

    assert either.start()["ready"]


@pytest.mark.thorough
def test_the_only_manager_gets_over_a_lost_key_by_recovering(cluster):
    manager, runner = cluster.add(), cluster.add_runner()
    manager.stop()
    (manager.data_dir / "node.key").unlink()

    assert "If this is the only manager, run `raftctl recover`" in manager.run("start", code=1).stderr
    manager.run("recover")
    manager.start()

    assert_runs_a_task(manager, runner)


@pytest.mark.thorough
def test_a_certificate_is_renewed_while_its_node_runs(manager, either, certifier, gate):
    def start_shortly_before_renewal(lead):
        """On a slow machine it may be due by the time that the node is up, which shows nothing."""
        planted = certifier.plant(either, expires=RENEW_BEFORE + timedelta(seconds=lead))
        return "reusing the certificate" in either.restart() and planted

    with undisturbed_tasks(manager, gate, either):
        planted = next(filter(None, map(start_shortly_before_renewal, (4, 10, 30))))

        eventually(lambda: certificate_of(either).expires > planted.expires + 300 * DAY)

        eventually(lambda: shown_by(either) == certificate_of(either).pem)  # It is used only once it has been synced.
        assert eventually(either.status).node.pid == either.pid


@pytest.mark.thorough
def test_a_cluster_that_was_off_until_its_certificates_expired_comes_back_without_its_removed_node(cluster, tmp_path):
    first = cluster.form(3).nodes[0]
    runner, removed = cluster.add_runner(), cluster.add_runner()
    certifier = Certifier.from_backup(first, tmp_path / "backup")
    removed.stop()
    first.run("node", "rm", removed.name)
    for node in (runner, *cluster.nodes):
        node.kill()
    expired = {
        node: certifier.plant(node, begins=-400 * DAY, expires=-35 * DAY) for node in (*cluster.nodes, runner, removed)
    }

    cluster.start(runner, *cluster.nodes)

    assert_runs_a_task(first, runner)
    assert all("it has expired" in node.log() for node in (*cluster.nodes, runner))
    assert "removed" in removed.run("start", code=1).stderr
    assert certificate_of(removed) == expired[removed]
    assert removed.name not in records(first)
