"""Rotating the CA of real daemons. Every certificate and key here is of the test's own cluster."""

import asyncio
import contextlib
import http.client
import json
import shutil
import signal
import stat
import threading
from functools import partial

import pytest
from msgspec.structs import replace

import statemachine as sm
from statemachine.client.rpc import admission, credentials
from statemachine.model.cluster.trust import Endorsement, SignedTrust
from statemachine.node.directory import DataDirectory, write_document
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests.admission import ReadTrust, RecertifyUser
from statemachine.protocol.requests.cluster import OpenRegistry
from statemachine.runtime.concurrency import running
from tests.errors import raises_code
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import SECRET, new_peers
from tests.system.nodes.helpers import assert_runs_a_task, invite, undisturbed_tasks
from tests.system.nodes.issuer import Certifier, certificate_of, credential_of
from tests.system.services import rigs as services
from transports import certificates, listening, tls
from transports.address import Address, ListenAddress
from transports.certificates import Authority
from transports.channel import Channel

pytestmark = pytest.mark.thorough


def node_file(node):
    return DataDirectory(node.data_dir).node()


def add_user(manager, path, role="writer"):
    with manager.connect() as client:
        client.users.add(path.stem, role=role, output=path)
    return path


def ca_status(manager):
    with manager.connect() as client:
        return client.ca.status()


def rotate(manager):
    with manager.connect() as client:
        return client.ca.rotate(timeout=TIMEOUT)


def write_as(path, timeout=TIMEOUT):
    with sm.connect(credentials=path, timeout=timeout) as client:
        client.kv.put("by", path.stem.encode())


def as_release_0_1_wrote_it(path):
    document = json.loads(path.read_text())
    del document["trust"]
    path.write_text(json.dumps(document))


async def greeted(node, credential, hello, authority=None):
    """Open a link to a node with this certificate, and return it if the node accepts the handshake."""
    link = await tls.dial(Address.parse(node.address), tls.client_context(authority, credential))
    await handshake.greet(link, hello)
    return link


def is_let_in(node, credential, hello):
    async def attempt():
        with contextlib.suppress(OSError):
            (await greeted(node, credential, hello)).close()
            return True
        return False

    return asyncio.run(attempt())


def new_manager_from(authority):
    """The certificate and the key of a manager that the cluster has never had."""
    key = certificates.new_key()
    return authority.issue(certificates.public_key(key), "0123456789abcdef", "manager", ["localhost"]), key


@contextlib.asynccontextmanager
async def stand_in(credential, client_authority, documents=(), listen=("127.0.0.1", 0)):
    """A server with this certificate that offers these trust documents. Yields its address and who has greeted it."""
    greeters = []

    async def answer(request):
        if isinstance(request, ReadTrust):
            greeters.append("a reader of the chain")
            return [each for each in documents if each.trust.serial > request.after]
        raise sm.Unavailable("it is a stand-in")

    async def serve(link):
        if await handshake.receive(link, handshake.accept_anyone):
            greeters.extend([link.peer.name] if link.peer else [])
            await Channel(link).run(partial(dispatch.answer, answer))

    with listening.bind(ListenAddress(*listen)) as listener:
        async with running(tls.serve(listener, tls.server_context(client_authority, credential), serve)):
            yield f"{listen[0]}:{listener.getsockname()[1]}", greeters


def greeters_of_stand_in(path, credential, documents=()):
    """Point a copy of a credentials file at a stand-in. Returns who greeted that, and whether the copy changed."""
    held, copy = credentials.read(path), path.with_suffix(".copy")

    async def attempt():
        async with stand_in(credential, held.authority.encode(), documents) as (address, greeters):
            copy.write_bytes(before := replace(held, managers=[address]).encode())
            async with sm.connect_async(credentials=copy, timeout=1.5) as client:
                with pytest.raises(sm.Unavailable):
                    await client.kv.get("key")
            return set(greeters), copy.read_bytes() != before

    return asyncio.run(attempt())


class Writer(threading.Thread):
    """Writes and reads a counter without a pause, and keeps any error."""

    def __init__(self, connect):
        super().__init__()
        self._connect, self._done, self.written, self.errors = connect, threading.Event(), 0, []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self.join()

    def run(self):
        while not self._done.wait(0.02):
            try:
                with self._connect() as client:
                    client.kv.put(f"counter/{self.name}", b"%d" % (self.written + 1))
                    self.written = int(client.kv.get(f"counter/{self.name}").value)
            except sm.Error as error:
                self.errors.append(error)


def test_a_rotation_under_a_service_a_lock_and_a_leader_kill_fails_no_request(cluster, tmp_path, gate):
    runner = cluster.form(3, node_ttl="8s").add_runner()
    holdup = cluster.add_runner()
    leader, (manager, other) = cluster.leader(), cluster.followers()
    old = Certifier.from_backup(manager, tmp_path / "backup")
    held_file, fresh_file = (add_user(manager, tmp_path / name) for name in ("holder.json", "visitor.json"))
    user_before, cluster_id = credentials.read(held_file), node_file(runner).cluster_id
    as_runner, as_manager = credential_of(runner), new_manager_from(old.authority)
    raft = handshake.Hello(incarnation=node_file(manager).incarnation)
    assert is_let_in(manager, as_runner, handshake.Hello())
    assert is_let_in(manager, as_manager, raft)
    assert "holder" in greeters_of_stand_in(held_file, as_manager)[0]
    port = services.free_port()
    services.apply(manager, services.web(publish=port, constraints={"node": runner.name}), "--wait")
    serving = services.running(manager)

    with (
        undisturbed_tasks(manager, gate, runner, other),
        services.Traffic([services.host_of(runner), services.host_of(manager)], port) as traffic,
        sm.connect(credentials=held_file, timeout=TIMEOUT) as client,
        client.lock("the lock", ttl=20) as held,
        contextlib.closing(client.kv.mirror("counter/")) as mirror,
        Writer(lambda: contextlib.nullcontext(client)) as steady,
        Writer(lambda: sm.connect(credentials=fresh_file, timeout=TIMEOUT)) as reconnecting,
    ):
        holdup.pause()
        interrupted = manager.spawn("ca", "rotate")
        eventually(lambda: ca_status(manager).waiting_for == [holdup.name])
        assert holdup.name in manager.check("ca").detail
        interrupted.send_signal(signal.SIGINT)
        interrupted.communicate(timeout=TIMEOUT)
        leader.kill()
        holdup.resume()
        eventually(lambda: not ca_status(manager).rotating)

        during = steady.written, reconnecting.written
        eventually(lambda: steady.written > during[0] and reconnecting.written > during[1])
        eventually(lambda: int(mirror[f"counter/{steady.name}"]) > during[0])
        eventually(lambda: ca_status(manager).users_behind == [])
        assert not held.lost.is_set()

    assert (traffic.errors, steady.errors, reconnecting.errors) == ([], [], [])
    assert [task.id for task in services.running(manager)] == [task.id for task in serving]
    assert (ca_status(manager).generation, ca_status(manager).nodes_behind) == (1, [leader.name])
    cluster.start(leader)
    eventually(lambda: ca_status(manager).nodes_behind == [])
    new = Certifier.from_backup(manager, tmp_path / "backup").authority.certificate
    assert new != old.authority.certificate
    for node in (*cluster.nodes, *cluster.runners):
        assert (node_file(node).trust.authorities, node_file(node).cluster_id) == ((new.decode(),), cluster_id)
        assert (node.data_dir / "ca.crt").read_bytes() == new
        assert certificate_of(node)
    assert credentials.read(held_file).authority == credentials.read(fresh_file).authority == new.decode()

    user_key = user_before.key.encode()
    as_user = old.authority.issue(certificates.public_key(user_key), "holder", "user"), user_key
    for node in cluster.nodes:
        assert is_let_in(node, credential_of(runner), handshake.Hello())
        assert not is_let_in(node, (old.like(runner), as_runner[1]), handshake.Hello(runner=runner.id))
        assert not is_let_in(node, new_manager_from(old.authority), raft)
        assert not is_let_in(node, as_user, handshake.Hello())
    assert not is_let_in(runner, as_manager, handshake.Hello())
    assert greeters_of_stand_in(held_file, as_manager) == ({"a reader of the chain"}, False)


def test_the_old_key_cannot_be_used_to_get_the_new_one_during_a_rotation(cluster, tmp_path):
    manager = cluster.add("--node-ttl", "60s")
    holdup = cluster.add_runner()
    old = Certifier.from_backup(manager, tmp_path / "backup").authority
    raft = handshake.Hello(incarnation=node_file(manager).incarnation)
    holdup.pause()

    async def watch_the_log():
        link, frames = await greeted(manager, new_manager_from(old), raft, old.certificate), []
        link.attach(frames.append)
        async with sm.connect_async(manager.data_dir) as client, asyncio.timeout(TIMEOUT):
            while not frames:  # Before the rotation, the leader takes it for a new manager.
                await asyncio.sleep(0.05)
            with pytest.raises(sm.Timeout):
                await client.ca.rotate(timeout=0)
            while (await client.ca.status()).waiting_for != [holdup.name]:
                await asyncio.sleep(0.05)
            assert link.closed.done()
        with raises_code("unknown_certificate"):
            await greeted(manager, new_manager_from(old), raft)

    asyncio.run(watch_the_log())
    holdup.resume()
    assert rotate(manager).generation == 1


def test_nodes_and_a_client_that_were_off_follow_two_rotations(cluster, tmp_path):
    runner = cluster.form(3).add_runner()
    first, second, absent = cluster.nodes
    path = add_user(first, tmp_path / "ada.json")
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    code = invite(first)
    runner.stop()
    absent.stop()

    said = first.run("ca", "rotate").stderr
    found = first.json("ca", "rotate")

    assert [name for name in (runner.name, absent.name, "ada") if name not in said] == []
    assert (found["generation"], found["users_behind"]) == (2, ["ada"])
    assert found["nodes_behind"] == [absent.name, runner.name]
    second.kill()  # The cluster has no quorum until the manager that was off has followed.
    cluster.start(absent)
    cluster.start(runner)
    assert_runs_a_task(first, runner)
    write_as(link)
    assert credentials.read(path).authority == node_file(first).authority
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    eventually(lambda: not (found := ca_status(first)).nodes_behind and not found.users_behind)

    late = cluster.node()
    late.fails("join_code_wrong_cluster", "join", code.peer, "--code", code.code, "--listen", late.listen)
    assert node_file(cluster.add_runner()).cluster_id == node_file(runner).cluster_id == found["cluster_id"]
    runner.stop()
    runner.run("join", code.peer, "--code", code.code)  # A unit may repeat the command with which its node joined.


def test_a_removed_managers_disk_cannot_vouch_for_another_ca(cluster, tmp_path):
    runner = cluster.form(3).add_runner()
    manager, demoted, removed = cluster.nodes
    eventually(lambda: len(node_file(runner).trust.managers) == 3)
    path = add_user(manager, tmp_path / "ada.json")
    old, held = Certifier.from_backup(manager, tmp_path / "backup").authority, credentials.read(path).trust
    stolen_key, own = credential_of(removed)[1], Authority.create("another")
    runner.stop()
    assert "ca rotate" in manager.run("node", "rm", removed.name).stderr
    eventually(lambda: not removed.is_running)
    rotate(manager)
    assert "ca rotate" in manager.run("node", "demote", demoted.name).stderr

    offered = replace(held, authority=own.certificate.decode(), serial=2**62, generation=9)
    signatures = [
        Endorsement(claimed, certificates.public_key(key), certificates.sign(key, offered.statement))
        for claimed in held.managers
        for key in (stolen_key, old.key, own.key)
    ]
    documents, as_manager = [SignedTrust(offered, tuple(signatures))], new_manager_from(own)
    assert greeters_of_stand_in(path, as_manager, documents) == ({"a reader of the chain"}, False)

    async def offer_to_the_runner():
        real = node_file(runner)
        async with stand_in(as_manager, old.certificate, documents) as (address, _), asyncio.timeout(TIMEOUT):
            write_document(
                runner.data_dir / "node.json", replace(real, managers={"x": Address.parse(address)}, dialled={})
            )
            starting = runner.spawn("start", "--foreground")
            await asyncio.to_thread(eventually, lambda: "ca trust" in runner.check("certificate").detail)
            starting.terminate()
            await asyncio.to_thread(starting.communicate)
        assert node_file(runner).trust == real.trust
        write_document(runner.data_dir / "node.json", replace(node_file(runner), managers=real.managers))

    asyncio.run(offer_to_the_runner())
    cluster.start(runner)
    write_as(path)
    assert "ca rotate" not in manager.run("node", "rm", runner.name).stderr


def test_a_file_and_a_node_that_cannot_follow_are_told_what_to_do(cluster, tmp_path):
    manager = cluster.add()
    runner = cluster.add_runner()
    path = add_user(manager, tmp_path / "ada.json")
    runner.stop()
    as_release_0_1_wrote_it(path)
    as_release_0_1_wrote_it(runner.data_dir / "node.json")
    before = path.read_bytes()
    fingerprint = rotate(manager).fingerprint

    with sm.connect(credentials=path) as running_client:
        with pytest.raises(sm.Unavailable, match="ca trust"):
            running_client.options(timeout=2).kv.get("key")
        with raises_code("fingerprint_unknown"):
            sm.trust_ca("0" * 40, credentials=path)
        with pytest.raises(sm.Invalid):
            sm.trust_ca("yes", credentials=path)
        assert path.read_bytes() == before
        sm.trust_ca(fingerprint, credentials=path)
        assert ca_status(manager).users_behind == []
        running_client.kv.put("key", b"value")

    starting = runner.spawn("start", "--foreground")
    eventually(lambda: "ca trust" in runner.check("certificate").detail)
    runner.fails("directory_in_use", "ca", "trust", fingerprint)
    starting.terminate()
    starting.communicate(timeout=TIMEOUT)
    runner.run("ca", "trust", fingerprint)
    cluster.start(runner)

    assert rotate(manager).nodes_behind == []
    write_as(path)


@pytest.mark.parametrize("cause", ["release 0.1 wrote it", "one of two managers left"])
def test_an_admin_whose_file_cannot_follow_is_not_locked_out_by_its_own_rotation(cluster, cause):
    manager, other = cluster.add(), cluster.add()
    admin = manager.as_user("admin", "ada")
    if cause == "release 0.1 wrote it":
        as_release_0_1_wrote_it(manager.data_dir.parent / "ada.json")
    else:
        admin.run("node", "rm", other.name)

    admin.run("ca", "rotate")

    assert admin.json("ca", "status")["users_stranded"] == []


def test_a_file_that_follows_a_rotation_learns_the_managers_addresses(cluster, tmp_path):
    first = cluster.add()
    path = add_user(first, tmp_path / "ada.json")
    others = [cluster.add(), cluster.add()]
    rotate(first)
    write_as(path)

    first.stop()

    assert set(credentials.read(path).managers) == {node.address for node in (first, *others)}
    write_as(path)


def test_only_an_admin_rotates_and_only_a_users_own_key_gets_a_certificate(cluster, tmp_path):
    manager = cluster.add()
    operator, admin = (add_user(manager, tmp_path / f"{role}.json", role) for role in ("operator", "admin"))
    with sm.connect(credentials=operator) as client, pytest.raises(sm.Denied):
        client.ca.rotate()
    manager.run("user", "rm", "operator")
    with sm.connect(credentials=admin) as client:
        assert client.ca.rotate(timeout=TIMEOUT).generation == 1

    with pytest.raises(sm.Denied, match="operator"):
        write_as(operator)
    own, admins = certificates.new_key(), credentials.read(admin).key.encode()
    for claimed in (own, admins):
        request = RecertifyUser("admin", certificates.public_key(claimed))

        def signed(link, request=request):
            return replace(request, signature=certificates.sign(own, request.statement(link.key)))

        with pytest.raises(sm.Denied):
            asyncio.run(
                admission.ask([Address.parse(manager.address)], node_file(manager).authority.encode(), signed, 9)
            )


def test_a_file_that_cannot_be_written_works_and_stays_listed(cluster, tmp_path):
    manager = cluster.add()
    path = add_user(manager, tmp_path / "ada.json")
    before = path.read_bytes()
    (tmp_path / ".ada.json.new").mkdir()  # Unlike a file's mode, this also stops root from replacing the file.
    rotate(manager)

    write_as(path)

    assert (path.read_bytes(), ca_status(manager).users_behind) == (before, ["ada"])


def test_a_cluster_that_is_restored_keeps_its_id_and_its_runners_follow_the_next_rotation(cluster, tmp_path):
    manager = cluster.add()
    runner = cluster.add_runner()
    cluster_id = rotate(manager).cluster_id
    manager.run("snapshot", "save", tmp_path / "backup")
    manager.kill()
    restored = cluster.node(listen=manager.address)
    restored.run("snapshot", "restore", tmp_path / "backup", "--name", restored.name)
    restored.start("--listen", restored.listen)
    eventually(runner.is_healthy)

    found = rotate(restored)

    assert (found.cluster_id, found.generation, found.nodes_behind) == (cluster_id, 2, [])
    assert node_file(runner).trust.authorities == node_file(restored).trust.authorities


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="needs docker-registry")
def test_the_registry_restarts_with_a_new_ca_and_a_request_waits_for_it(cluster):
    manager = cluster.add()
    with manager.connect(timeout=TIMEOUT) as client:
        client.registry.enable()

        def token():
            return client._runner.run(lambda: client._inner._caller.request(OpenRegistry(())))

        def catalog_status(found, bearer):
            address, context = found.address, tls.client_context(found.authority)
            with contextlib.closing(http.client.HTTPSConnection(address.host, address.port, context=context)) as link:
                link.request("GET", "/v2/_catalog", headers={"Authorization": f"Bearer {bearer}"})
                return link.getresponse().status

        old = token()
        client.ca.rotate()
        new = token()

        assert new.authority != old.authority
        assert (catalog_status(new, new.token), catalog_status(new, old.token)) == (200, 401)


async def test_embedded_replicas_keep_their_locks_and_the_old_secret_of_their_peers_admits_nobody(tmp_path):
    peers = new_peers()

    def start(number, secret):
        return sm.AsyncReplica.start(tmp_path / str(number), peers=peers, secret=secret, listen=peers[number])

    async def keep_waiting():
        async with start(2, SECRET):
            pytest.fail("the old secret admitted a manager")

    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(3 * TIMEOUT):
        replicas = await asyncio.gather(*(stack.enter_async_context(start(n, SECRET)) for n in range(3)))
        async with replicas[1].lock("the lock", ttl=3) as held:
            assert (await replicas[0].ca.rotate()).nodes_behind == []
            async with replicas[0].session(ttl=1) as session:  # Its renewals need a new link, to another manager.
                await asyncio.sleep(3)
                assert not session.lost.is_set()
            assert not held.lost.is_set()

        await replicas[2].close()
        shutil.rmtree(tmp_path / "2")
        async with running(keep_waiting()), sm.connect_async(tmp_path / "2") as client:
            while "rotated" not in (await client.status()).checks[0].detail:
                await asyncio.sleep(0.05)

        for replica in replicas[:2]:
            await replica.close()
        await asyncio.gather(*(stack.enter_async_context(start(n, SECRET[::-1])) for n in range(3)))
