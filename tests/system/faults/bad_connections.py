"""Connections that break the protocol, made to the TLS port of a daemon that the test started."""

import contextlib
import resource
import select
import socket
import struct

import msgspec
import psutil
import zstandard

from statemachine.node.directory import DataDirectory
from statemachine.protocol.handshake import PROTOCOL
from tests.system.faults.checks import assert_agreement, no_election
from tests.system.faults.clients import Writers
from tests.system.harness import TIMEOUT, eventually
from transports import listening, tls

_COMPRESSED = 1 << 31


def dial(node):
    host, _, port = node.address.rpartition(":")
    connection = socket.create_connection((host, int(port)), timeout=TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def dial_tls(node, *, certificate_of=None):
    directory = certificate_of and DataDirectory(certificate_of.data_dir)
    return tls.client_context(
        None, directory and (directory.certificate.read_bytes(), directory.key.read_bytes())
    ).wrap_socket(dial(node))


def hello(padding=0, *, compress=False):
    """Return a frame with a valid `Hello`, so that a refusal can only be due to the frame's size or timing."""
    body = msgspec.msgpack.encode({"protocol": PROTOCOL, "padding": bytes(padding)})
    body = zstandard.compress(body) if compress else body
    return struct.pack(">I", len(body) | (_COMPRESSED if compress else 0)) + body


def is_welcomed(connection, data, *, seconds_per_byte=None):
    """Send `data`, and return whether the daemon replies with a `Welcome` before it closes the connection."""
    try:
        if seconds_per_byte is None:
            connection.sendall(data)
        else:
            for byte in data:
                connection.sendall(bytes([byte]))
                if select.select([connection], [], [], seconds_per_byte)[0]:
                    break
        while reply := connection.recv(2**16):
            if b"authority" in reply:
                return True
    except TimeoutError:
        raise
    except OSError:
        pass
    return False


@contextlib.contextmanager
def undisturbed(cluster):
    """Yield the leader, and assert that it stays the leader and that no write fails until the block ends."""
    with no_election(cluster) as leader, Writers([leader]) as writers:
        writers.await_writes()
        yield leader
        writers.await_writes()
    assert not writers.failures, writers.failures


def flood(cluster, connections):
    """Open many idle connections, and check that the leader copes. One in ten sends a `Hello`, the rest nothing."""
    with undisturbed(cluster) as leader, _many_descriptors(), contextlib.ExitStack() as held:
        daemon = psutil.Process(leader.pid)
        descriptors, memory = daemon.num_fds(), daemon.memory_info().rss
        most = descriptors
        for number in range(connections):
            if number % 10:
                held.enter_context(dial(leader))
            else:
                assert is_welcomed(held.enter_context(dial_tls(leader)), hello())
                most = max(most, daemon.num_fds())
        growth = daemon.memory_info().rss - memory
        assert most < descriptors + 2 * listening.MAX_PENDING, f"from {descriptors} descriptors to {most}"

        cluster.add()
        held.close()
        eventually(lambda: daemon.num_fds() < descriptors + 10)

    assert_agreement(*cluster.nodes)
    return {"connections": connections, "more descriptors": most - descriptors, "RSS growth in KiB": growth // 1024}


@contextlib.contextmanager
def _many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
