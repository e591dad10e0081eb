"""Floods of bad requests to etcd's port, from threads of this test, cost only the front end's time."""

import contextlib
import socket
import ssl
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import hpack
import psutil
import pytest

from raftctl.api.etcd.transport import http2
from raftctl.api.etcd.transport.exchange import TOTAL_BUDGET
from statemachine.protocol.etcd import pb
from tests.raftctl.api.etcd.frames import frame
from tests.system.etcd.client import Etcd
from tests.system.etcd.processes import front_end_of

SECONDS = 6


def headers(stream, path="/etcdserverpb.KV/Put", more=()):
    fields = [(":method", "POST"), (":scheme", "http"), (":path", path), ("content-type", "application/grpc"), *more]
    return frame(http2.HEADERS, http2.END_HEADERS, stream, hpack.Encoder().encode(fields))


def data(stream, message, *, size=None, is_last=True):
    body = struct.pack("!BI", 0, len(message) if size is None else size) + message
    pieces = [frame(http2.DATA, 0, stream, body[start : start + 2**14]) for start in range(0, len(body), 2**14)]
    return b"".join(pieces) + frame(http2.DATA, http2.END_STREAM, stream, b"") * is_last


def floods():
    """What each flooding thread sends on each of its connections."""
    random, streams = Random(1), range(1, 2000, 2)
    too_large = pb.PutRequest(key=b"k", value=bytes(1_900_000)).SerializeToString()
    over_http2 = [
        b"".join(headers(each) + data(each, random.randbytes(50)) for each in streams),
        b"".join(headers(each) + data(each, too_large) for each in streams[:4]),
        b"".join(headers(each) + data(each, bytes(2**20), size=2**21, is_last=False) for each in streams[:80]),
        b"".join(headers(each) + frame(http2.RST_STREAM, 0, each, bytes(4)) for each in streams),
        b"".join(headers(each, more=[("token", str(each))]) + data(each, b"") for each in streams),
        frame(http2.PING, 0, 0, bytes(8)) * 20_000,
    ]
    post = b"POST /v3/kv/put HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    over_http1 = [post % 2**30 + bytes(8 * 2**20), post % 2**20 + b"[" * 2**20, random.randbytes(2**16)]
    return [http2.PREFACE + each for each in over_http2] + over_http1


def flood(url, payload, until):
    context, sent = ssl.create_default_context(), 0
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    while time.monotonic() < until:
        with contextlib.suppress(OSError), socket.create_connection((url.hostname, url.port), timeout=2) as plain:
            connection = context.wrap_socket(plain) if url.scheme == "https" else plain
            sent += 1
            with connection:
                connection.sendall(payload)
                connection.recv(1)
    return sent


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_flood_of_malformed_and_oversized_requests_causes_no_election(cluster, tmp_path, scheme):
    leader = cluster.form(3, "--etcd", f"{scheme}://127.0.0.1:0").leader()
    leader.run("user", "add", "writer", "--role", "writer", "--pem", tmp_path / "pem")
    term, front_end, payloads = leader.status().term, psutil.Process(front_end_of(leader)), floods()
    before, most = front_end.memory_info().rss, 0

    with Etcd(leader.etcd_url, tmp_path / "pem" if scheme == "https" else None) as etcd:
        stream, written, until = etcd.watch(b"honest"), [], time.monotonic() + SECONDS
        with ThreadPoolExecutor(len(payloads)) as pool:
            flooding = [pool.submit(flood, etcd.url, payload, until) for payload in payloads]
            while time.monotonic() < until:
                written.append(etcd.put(b"honest"))
                most = max(most, front_end.memory_info().rss)
        seen = []
        while len(seen) < len(written):
            seen += [event.kv.mod_revision for event in next(stream).events]

        assert all(each.result() for each in flooding)
        assert (seen, etcd.get(b"k")) == (written, {})
    assert [node.status().term for node in cluster.nodes] == [term] * 3
    assert (front_end_of(leader), most - before < 2 * TOTAL_BUDGET) == (front_end.pid, True)
    assert "fault" not in leader.log()
