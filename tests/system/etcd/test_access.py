"""Who may use etcd's API: certificates, tokens, roles and prefixes over TLS, and anyone but a web page on loopback."""

import contextlib
import secrets
import shutil

import pytest

from statemachine.model.cluster import record as cluster_record
from statemachine.replica.config import certify
from tests.statemachine.model.world import World
from tests.system.etcd.client import Etcd
from tests.system.harness import eventually
from transports import certificates

DENIED = "PERMISSION_DENIED", "etcdserver: permission denied"
NO_USER = "INVALID_ARGUMENT", "etcdserver: user name is empty"
BAD_TOKEN = "UNAUTHENTICATED", "etcdserver: invalid auth token"
BAD_PASSWORD = "INVALID_ARGUMENT", "etcdserver: authentication failed, invalid user ID or password"


class Users:
    def __init__(self, node, admin, folder, stack):
        self.url, self.admin, self._folder, self._stack = node.etcd_url, admin.users, folder, stack

    def add(self, role="writer", **options):
        self.admin.add(name := f"user-{secrets.token_hex(4)}", role=role, pem=self._folder / name, **options)
        return name

    def connect(self, name, **options):
        return self._stack.enter_context(Etcd(self.url, self._folder / name, **options))

    def log_in(self, name, how, **options):
        return self.connect(name, token=self.admin.create_token(name, **options).token if how == "token" else None)


@pytest.fixture
def users(etcd_cluster, tmp_path):
    with contextlib.ExitStack() as stack, (node := etcd_cluster.nodes[0]).connect() as admin:
        yield Users(node, admin, tmp_path, stack)


def test_without_a_login_a_caller_learns_only_the_version_the_health_and_the_client_urls(users, etcd_cluster):
    stranger = users.connect(users.add(), with_certificate=False)

    assert {stranger.fails(method) for method in ("Range", "Put", "Txn", "LeaseLeases", "Status", "Lock")} == {NO_USER}
    assert stranger.stream("Watch").ending() == ([], NO_USER)
    assert stranger.request("/v3/kv/range", {"key": "YQ=="})[1]["error"] == NO_USER[1]
    assert stranger.request("/health") == (200, {"health": "true", "reason": ""})
    urls = {node.etcd_url for node in etcd_cluster.nodes}
    eventually(lambda: {url for each in stranger.call("MemberList").members for url in each.clientURLs} == urls)
    listed = stranger.call("MemberList")
    assert [(each.name, list(each.peerURLs)) for each in listed.members] == [
        (f"{each.ID:x}", []) for each in listed.members
    ]
    assert listed.header.revision == 0


def test_a_token_is_a_password_of_its_own_user_only(users, prefix):
    alice, bob = users.add(), users.add()
    password, stranger = users.admin.create_token(alice).token, users.connect(alice, with_certificate=False)

    assert stranger.fails("Authenticate", name=bob, password=password) == BAD_PASSWORD
    assert stranger.fails("Authenticate", name=alice, password=password[:-1]) == BAD_PASSWORD
    assert users.connect(alice, token=password[:-1]).fails("Range", key=prefix) == BAD_TOKEN
    token = stranger.request("/v3/auth/authenticate", {"name": alice, "password": password})[1]["token"]
    assert stranger.request("/v3/kv/range", {"key": "YQ=="}, {"Authorization": token})[0] == 200
    assert users.connect(alice, token=token).put(prefix)


def test_a_nodes_certificate_is_not_a_login(users, etcd_cluster, tmp_path):
    node, _ = etcd_cluster.nodes[1], (tmp_path / "node").mkdir()
    for source, target in (("ca.crt", "ca.crt"), ("node.crt", "user.crt"), ("node.key", "user.key")):
        shutil.copy(node.data_dir / source, tmp_path / "node" / target)

    assert users.connect("node").fails("Range", key=b"a") == NO_USER


def test_a_runner_is_not_certified_for_a_host_name_that_it_asks_for():
    world, authority = World(), certificates.Authority.create("cluster")
    world.state.write(cluster_record.authority, "", cluster_record.StoredAuthority(*authority))
    public_key = certificates.public_key(certificates.new_key())

    def hosts_for(role):
        issued = certify(world.view, public_key, "node", role, ["manager.test"])
        return certificates.Certificate.read(issued, authority.certificate).hosts

    assert (hosts_for("manager"), hosts_for("runner")) == ({"manager.test"}, {"runner.invalid"})


@pytest.mark.parametrize("how", ["certificate", "token"])
def test_a_reader_reads_and_compares_but_changes_nothing(users, etcd, prefix, how):
    reader, revision = users.log_in(users.add("reader"), how), etcd.put(prefix, b"v")

    assert reader.get(prefix) == {prefix: b"v"}
    assert reader.call("Txn", failure=[{"request_range": {"key": prefix}}]).succeeded
    assert next(reader.watch(prefix, start_revision=revision)).events
    refused = {
        reader.fails("Put", key=prefix),
        reader.fails("Txn", failure=[{"request_delete_range": {"key": prefix}}]),
        reader.fails("LeaseGrant", TTL=5),
        reader.fails("Compact", revision=revision),
        reader.fails("Lock", name=prefix, lease=1),
    }
    assert refused == {DENIED}


def test_a_user_with_prefixes_sees_no_other_key_or_lease(users, etcd, prefix):
    own, other = prefix + b"own/", prefix + b"other"
    team, theirs = users.connect(users.add(prefixes=[own.decode()])), etcd.call("LeaseGrant", TTL=100).ID
    lease = team.call("LeaseGrant", TTL=100).ID
    stream = team.watch(b"\0", range_end=b"\0")
    etcd.put(other, lease=lease)
    team.put(own + b"k", lease=lease)

    everything = team.call("Range", key=b"\0", range_end=b"\0")
    assert ([each.key for each in everything.kvs], everything.count) == ([own + b"k"], 1)
    assert [event.kv.key for event in next(stream).events] == [own + b"k"]
    assert list(team.call("LeaseTimeToLive", ID=lease, keys=True).keys) == [own + b"k"]
    assert team.call("LeaseTimeToLive", ID=theirs).TTL == -1
    assert [each.ID for each in team.call("LeaseLeases").leases] == [lease]
    assert team.call("Status").dbSize == 0
    assert team.call("Lock", name=own + b"lock", lease=lease).key
    refused = {
        team.fails("Range", key=other),
        team.fails("Range", key=other, revision=everything.header.revision),
        team.fails("Put", key=other),
        team.fails("DeleteRange", key=b"\0", range_end=b"\0"),
        team.fails("Txn", compare=[{"key": other}]),
        team.fails("Txn", failure=[{"request_range": {"key": other, "revision": everything.header.revision}}]),
        team.fails("Leader", name=other),
        team.fails("Compact", revision=1),
    }
    assert refused == {DENIED}
    stream.send(create_request={"key": other})
    refusal = next(each for each in stream if each.created)
    assert (refusal.canceled, refusal.cancel_reason) == (True, f"rpc error: code = PermissionDenied desc = {DENIED[1]}")


@pytest.mark.parametrize(("how", "status"), [("certificate", DENIED), ("token", BAD_TOKEN)])
def test_removing_a_user_ends_its_open_streams_before_the_next_event(users, etcd, prefix, how, status):
    client = users.log_in(name := users.add(), how)
    watching, renewing, lease = (
        client.watch(prefix),
        client.stream("LeaseKeepAlive"),
        etcd.call("LeaseGrant", TTL=99).ID,
    )
    renewing.send(ID=lease)
    assert next(renewing).TTL == 99

    users.admin.remove(name)
    etcd.put(prefix, b"secret")
    renewing.send(ID=lease)

    assert watching.ending() == renewing.ending() == ([], status)
    assert client.fails("Range", key=prefix) == status


def test_a_token_that_is_revoked_or_expires_ends_its_streams(users, prefix):
    revoked, expiring = users.add(), users.add()
    streams = [users.log_in(revoked, "token").watch(prefix), users.log_in(expiring, "token", ttl=2).watch(prefix)]

    users.admin.revoke_tokens(revoked)

    assert [stream.ending() for stream in streams] == [([], BAD_TOKEN)] * 2
    assert users.connect(revoked).put(prefix), "the user's certificate still works"


def test_loopback_needs_no_login_and_is_only_a_writer(etcd):
    other = next(each.ID for each in etcd.call("MemberList").members if etcd.call("Status").leader != each.ID)

    assert etcd.fails("MoveLeader", targetID=other) == DENIED
    assert etcd.fails("Authenticate", name="a")[1] == "etcdserver: authentication is not enabled"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:8000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "a.test:2379"},
    ],
    ids=str,
)
def test_a_request_that_a_web_page_could_have_sent_is_refused(etcd, headers):
    body = {"key": "cGFnZQ==", "value": "eA=="}

    assert etcd.request("/v3/kv/put", body, {"Content-Type": "text/plain", **headers})[0] == 403
    assert etcd.get(b"page") == {}


@pytest.mark.thorough
def test_after_a_rotation_of_the_ca_the_port_has_a_new_certificate_and_open_streams_go_on(cluster, tmp_path):
    node = cluster.add("--etcd", "https://127.0.0.1:0")
    node.run("user", "add", "before", "--role", "writer", "--pem", tmp_path / "before")
    with Etcd(node.etcd_url, tmp_path / "before") as before:
        stream = before.watch(b"k")

        node.run("ca", "rotate")
        node.run("user", "add", "after", "--role", "writer", "--pem", tmp_path / "after")

        with Etcd(node.etcd_url, tmp_path / "after") as after:
            after.put(b"k")
        assert next(stream).events
    shutil.copy(tmp_path / "after/ca.crt", tmp_path / "before/ca.crt")

    def is_refused():
        with Etcd(node.etcd_url, tmp_path / "before") as old:
            return old.start("Range", key=b"k").exception()

    assert eventually(is_refused).code().name == "UNAVAILABLE"
