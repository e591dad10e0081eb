"""etcdctl, over http://, and over https:// with a certificate and with a password."""

import contextlib
import json
import shutil
import signal

import pytest

from tests.benchmarks.sides import etcd
from tests.clients.rigs import Managers, Programs, loopback_network
from tests.system.harness import TIMEOUT, Cluster, eventually

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not (shutil.which("etcdctl") and shutil.which("etcd")), reason="needs etcdctl and etcd"),
]


class Etcdctl:
    def __init__(self, programs, urls, login=()):
        self.programs, self.urls, self.login = programs, urls, login

    def at(self, *urls):
        return Etcdctl(self.programs, urls, self.login)

    def run(self, *args, **options):
        return self.programs.run(*self._command(args), **options)

    def words(self, *args, **options):
        return self.run(*args, **options).stdout.split()

    def json(self, *args, **options):
        return json.loads(self.run("--write-out=json", *args, **options).stdout)

    def start(self, *args):
        return self.programs.start(args[0], *self._command(args))

    def _command(self, args):
        timeouts = f"--dial-timeout={TIMEOUT}s", f"--command-timeout={TIMEOUT}s"
        return "etcdctl", f"--endpoints={','.join(self.urls)}", *timeouts, *self.login, *args


@pytest.fixture(scope="module", params=["http", "certificate", "password"])
def access(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, access):
    """The tests of one kind of access share a cluster. Each must leave three healthy managers behind."""
    with Cluster(tmp_path_factory.mktemp(access)) as made:
        yield made


@pytest.fixture(scope="module")
def managers(cluster, access):
    return Managers(cluster, "http" if access == "http" else "https")


@pytest.fixture(scope="module")
def logins(managers, access):
    """For each role, the options that log in with it. Over http://, everyone is a writer."""

    def options(role):
        user = managers.add_user(f"a-{role}", role)
        certificate = f"--cert={user.folder}/user.crt", f"--key={user.folder}/user.key"
        password = (f"--user={user.name}:{user.password}",)
        return f"--cacert={user.folder}/ca.crt", *(certificate if access == "certificate" else password)

    return {"writer": ()} if access == "http" else {role: options(role) for role in ("writer", "admin")}


@pytest.fixture
def programs(tmp_path):
    with contextlib.closing(Programs(tmp_path / "programs")) as made:
        yield made


@pytest.fixture
def etcdctl(programs, managers, logins):
    return Etcdctl(programs, managers.urls, logins["writer"])


@pytest.fixture
def real_etcd(tmp_path, programs):
    """etcdctl for one member of a real etcd."""
    host = f"{loopback_network()}.1"
    with contextlib.closing(etcd.Member(tmp_path, host, [host])) as member:
        made = Etcdctl(programs, [member.url])
        eventually(lambda: made.run("endpoint", "health", code=None).returncode == 0)
        yield made


def test_etcdctl_reads_and_writes_keys(etcdctl):
    first = etcdctl.json("put", "keys/a", "1")["header"]["revision"]
    assert etcdctl.words("put", "keys/a", "2", "--prev-kv") == ["OK", "keys/a", "1"]
    swap = 'value("keys/a") = "2"\n\nput keys/a 3\nput keys/b 4\n\nget keys/a\n\n'
    assert etcdctl.words("txn", input=swap) == ["SUCCESS", "OK", "OK"]
    assert etcdctl.words("txn", input=swap) == ["FAILURE", "keys/a", "3"]

    assert etcdctl.words("get", "--prefix", "keys/", "--order=DESCEND") == ["keys/b", "4", "keys/a", "3"]
    assert etcdctl.words("get", "--prefix", "keys/", f"--rev={first}") == ["keys/a", "1"]
    assert etcdctl.words("del", "--prefix", "keys/") == ["2"]
    assert etcdctl.words("get", "--prefix", "keys/") == []


def test_etcdctl_manages_leases(etcdctl):
    lease = etcdctl.words("lease", "grant", "300")[1]
    etcdctl.run("put", "leased", "1", f"--lease={lease}")

    assert lease in etcdctl.words("lease", "list")
    assert "TTL(300)" in etcdctl.words("lease", "keep-alive", "--once", lease)
    assert "keys([leased])" in etcdctl.words("lease", "timetolive", "--keys", lease)

    etcdctl.run("lease", "revoke", lease)
    assert etcdctl.words("get", "leased") == []
    assert "requested lease not found" in etcdctl.run("put", "leased", "1", f"--lease={lease}", code=1).stderr


def test_etcdctl_describes_the_cluster(etcdctl, managers):
    members = etcdctl.json("member", "list")["members"]
    ids = {url: member["ID"] for member in members for url in member["clientURLs"]}
    assert sorted(ids) == sorted(managers.urls)

    statuses = {each["Endpoint"]: each["Status"] for each in etcdctl.json("endpoint", "status", "--cluster")}
    assert {url: status["header"]["member_id"] for url, status in statuses.items()} == ids
    assert {status["leader"] for status in statuses.values()} == {ids[managers.leader_url()]}
    assert [each["health"] for each in etcdctl.json("endpoint", "health")] == [True] * 3
    assert etcdctl.words("alarm", "list") == []


def test_etcdctl_moves_the_leader_only_for_an_admin(etcdctl, programs, managers, logins):
    leader = managers.leader_url()
    target = next(each for each in etcdctl.json("member", "list")["members"] if each["clientURLs"] != [leader])
    move = "move-leader", f"{target['ID']:x}"

    assert "permission denied" in etcdctl.run(*move, code=1).stderr
    assert managers.leader_url() == leader

    if "admin" in logins:
        Etcdctl(programs, managers.urls, logins["admin"]).run(*move)
        assert [managers.leader_url()] == target["clientURLs"]


@pytest.mark.parametrize("access", ["http", "certificate"], indirect=True)
def test_etcdctl_mirrors_a_real_etcd_into_the_cluster(etcdctl, real_etcd):
    """etcdctl 3.4 has no option for the destination's password."""
    real_etcd.run("put", "inbound/before", "1")
    login = [option.replace("--", "--dest-", 1) for option in etcdctl.login]
    mirror = real_etcd.start("make-mirror", "--prefix=inbound/", *login, etcdctl.urls[0])
    mirror.until(lambda: etcdctl.words("get", "--prefix", "inbound/") == ["inbound/before", "1"])

    real_etcd.run("txn", input="\ndel inbound/before\nput inbound/after 2\n\n\n")

    mirror.until(lambda: etcdctl.words("get", "--prefix", "inbound/") == ["inbound/after", "2"])


def test_etcdctl_keeps_locks_elections_watches_and_mirrors_through_kills_of_the_leader(etcdctl, real_etcd, managers):
    def queue(name):
        return etcdctl.json("get", "--prefix", f"{name}/").get("kvs", [])

    start = etcdctl.json("put", "watched/before", "0")["header"]["revision"]
    watch = etcdctl.start("watch", "--prefix", "watched/", f"--rev={start}")
    mirror = etcdctl.start("make-mirror", "--prefix=watched/", *real_etcd.urls)
    holder, elected = etcdctl.start("lock", "lock"), etcdctl.start("elect", "election", "first")
    holder.await_lines()
    elected.await_lines()
    waiter, candidate = etcdctl.start("lock", "lock"), etcdctl.start("elect", "election", "second")
    observer = etcdctl.start("elect", "--listen", "election")
    eventually(lambda: len(queue("lock")) == len(queue("election")) == 2)
    observer.await_lines()
    watch.await_lines()
    mirror.until(lambda: real_etcd.words("get", "watched/before"))
    queues, events = (queue("lock"), queue("election")), ["PUT", "watched/before", "0"]

    for number in managers.leader_kills():
        survivors = etcdctl.at(*(url for url in managers.urls if url != managers.urls[number]))
        managers.leader_url()  # A put during the election may end with an unknown outcome, as in etcd.
        survivors.run("put", f"watched/{number}", "1")
        events += ["PUT", f"watched/{number}", "1"]
        watch.await_lines(len(events))
        mirror.until(lambda number=number: real_etcd.words("get", f"watched/{number}"))

    assert watch.lines() == events
    assert real_etcd.words("get", "--prefix", "watched/") == etcdctl.words("get", "--prefix", "watched/")
    assert (queue("lock"), queue("election")) == queues
    assert waiter.lines() == candidate.lines() == []

    for program in (holder, elected):
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(TIMEOUT) == 0
    waiter.await_lines()
    candidate.until(lambda: "second" in candidate.lines())
    observer.until(lambda: "second" in observer.lines())
    assert observer.lines()[1::2] == ["first", "second"]
