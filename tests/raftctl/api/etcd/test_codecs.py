"""Fuzzes the reading of requests as gRPC and as JSON, and their translation into the store's operations."""

import asyncio
import contextlib
import json
import struct
from types import SimpleNamespace

import pytest
from google.protobuf import json_format
from hypothesis import given, settings, strategies as st

from raftctl.api.etcd import grpc, json_gateway, methods
from raftctl.api.etcd.errors import TOO_MANY_OPERATIONS, Code, Failure
from raftctl.api.etcd.services import kv, operations
from statemachine.model.kv import transactions
from statemachine.protocol.etcd import pb
from tests.raftctl.api.etcd.frames import Wire

WATCH = methods.BY_JSON_PATH[b"watch"]
NAMES = sorted({field.name for kind in vars(pb).values() for field in kind.DESCRIPTOR.fields} | {"rangeEnd", "other"})
TXN_NAMES = ["compare", "success", "failure", "request_txn", "request_put", "request_range", "key", "target", "limit"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
DOCUMENTS = st.recursive(
    SCALARS | st.sampled_from(["YQ==", "-1", "1e3", "MOD", "\ud800", 10**400]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(NAMES) | st.sampled_from(TXN_NAMES), inner, max_size=3)
    ),
)
CREATIONS = st.lists(st.builds(lambda key: pb.WatchRequest(create_request={"key": key}), st.binary(max_size=9)))


def read_stream(codec_class, body, cuts):
    """Send a body in pieces, and return the requests that were read from it, and the status that ended that, if any."""
    read, failures = [], []

    async def handle(exchange):
        try:
            async for request in codec_class(exchange).read_each(WATCH):
                read.append(request)
        except Failure as failure:
            failures.append(failure.status.code)
        await exchange.respond(200, (), b"")

    async def story():
        wire, ends = Wire(handle), sorted({cut % (len(body) + 1) for cut in cuts} | {len(body)})
        head = b"POST / HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % len(body)
        assert await wire.feed(head, *(body[start:end] for start, end in zip([0, *ends], ends, strict=False)))
        await wire.hang_up()

    asyncio.run(story())
    return read, failures


@settings(max_examples=60)
@given(CREATIONS, st.lists(st.integers(0), max_size=6), st.sampled_from(["", "\n", " \r\n"]))
def test_a_streams_requests_are_read_whole_wherever_its_body_is_cut(requests, cuts, separator):
    framed = b"".join(struct.pack("!BI", 0, each.ByteSize()) + each.SerializeToString() for each in requests)
    documents = (json.dumps({**json_format.MessageToDict(each), "é": "}"}, ensure_ascii=False) for each in requests)

    assert read_stream(grpc._GrpcCodec, framed, cuts) == (requests, [])
    assert read_stream(json_gateway._JsonCodec, separator.join(documents).encode(), cuts) == (requests, [])


@settings(max_examples=200)
@given(
    st.lists(st.binary(max_size=6) | st.sampled_from([b"{}", b"{", b'"', b"\0\0\0\0\2", b"[" * 5000])), st.integers(0)
)
def test_any_body_is_read_or_refused(pieces, cut):
    body = b"".join(pieces)

    assert set(read_stream(json_gateway._JsonCodec, body, [cut])[1]) <= {Code.INVALID_ARGUMENT}
    assert set(read_stream(grpc._GrpcCodec, body, [cut])[1]) <= {
        Code.INTERNAL,
        Code.UNIMPLEMENTED,
        Code.RESOURCE_EXHAUSTED,
    }


def test_a_document_with_more_values_than_any_request_is_refused_without_being_parsed(monkeypatch):
    body = b'{"success": [%s{}]}' % (b"{}," * 100_000)
    monkeypatch.setattr(json_gateway, "parse", lambda *_: pytest.fail("it was parsed"))

    async def handle(exchange):
        await json_gateway._JsonCodec(exchange).read_one(methods.BY_JSON_PATH[b"kv/txn"])

    async def read():
        yield body
        yield b""

    exchange = SimpleNamespace(read=read().__anext__, is_body_complete=True)
    with pytest.raises(Failure) as raised:
        asyncio.run(handle(exchange))
    assert raised.value.status == TOO_MANY_OPERATIONS
    assert read_stream(json_gateway._JsonCodec, body, []) == ([], [Code.INVALID_ARGUMENT])


@settings(max_examples=500)
@given(
    st.sampled_from(sorted({method.request for method in methods.METHODS}, key=str)) | st.just(pb.TxnRequest), DOCUMENTS
)
def test_any_document_is_a_request_or_is_refused(kind, document):
    try:
        request = json_gateway.parse(kind, document)
    except Failure as failure:
        assert failure.status.code == Code.INVALID_ARGUMENT
    else:
        assert kind.FromString(request.SerializeToString()) == request


INT64, KEYS = st.integers(-(2**63), 2**63 - 1), st.sampled_from([b"", b"\0", b"a", b"b", b"\xff"])
SPANS = {"key": KEYS, "range_end": KEYS}
RANGES = st.fixed_dictionaries(SPANS, optional={"limit": INT64, "revision": INT64, "sort_target": st.integers(-1, 5)})
COMPARES = st.fixed_dictionaries(
    SPANS, optional={"target": st.integers(-1, 5), "result": st.integers(0, 4), "lease": INT64}
)
LEAVES = st.one_of(
    st.fixed_dictionaries({"request_range": RANGES}),
    st.fixed_dictionaries({"request_put": st.fixed_dictionaries({"key": KEYS, "lease": INT64})}),
    st.fixed_dictionaries({"request_delete_range": st.fixed_dictionaries(SPANS)}),
)


def transactions_of(parts):
    branch = st.lists(parts, max_size=3)
    return st.fixed_dictionaries({"compare": st.lists(COMPARES, max_size=1), "success": branch, "failure": branch})


@settings(max_examples=60)
@given(
    transactions_of(st.recursive(LEAVES, lambda inner: st.fixed_dictionaries({"request_txn": transactions_of(inner)})))
)
def test_any_transaction_is_refused_or_becomes_a_command_that_a_manager_can_decode(fields):
    request = pb.TxnRequest(**fields)
    with contextlib.suppress(Failure):
        operations.count_parts(request)
        operations.check_overlaps(request.success)
        translated = kv._Translation(request)._txn

        assert transactions.run.unpack(transactions.run.pack(translated, None)).txn == translated
