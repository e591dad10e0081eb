"""Sends one request to etcd or to raftctl, as gRPC or as JSON, without using raftctl's own message definitions.

A request is a dict of bytes, numbers and enums, under the field names in etcd's `.proto` files. An answer is a document
in the JSON gateway's form under either protocol, so its numbers are strings and its bytes are base64.
"""

import base64
import contextlib
import enum
import http.client
import json
import queue
import socket
import threading
from random import Random
from urllib.parse import urlsplit

import grpc
from aetcd.rpc import kv_pb2, rpc_pb2
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from tests.system.harness import TIMEOUT

GRPC, JSON = "gRPC", "JSON"

_JSON_PATHS = {
    "Range": ["kv/range"],
    "Put": ["kv/put"],
    "DeleteRange": ["kv/deleterange"],
    "Txn": ["kv/txn"],
    "Compact": ["kv/compaction"],
    "Watch": ["watch"],
    "LeaseGrant": ["lease/grant"],
    "LeaseRevoke": ["lease/revoke", "kv/lease/revoke"],
    "LeaseKeepAlive": ["lease/keepalive"],
    "LeaseTimeToLive": ["lease/timetolive", "kv/lease/timetolive"],
    "LeaseLeases": ["lease/leases", "kv/lease/leases"],
    **{name: [f"lock/{name.lower()}"] for name in ("Lock", "Unlock")},
    **{name: [f"election/{name.lower()}"] for name in ("Campaign", "Proclaim", "Leader", "Observe", "Resign")},
}
_HEADER, _LEADER = ".etcdserverpb.ResponseHeader header", ".v3electionpb.LeaderKey leader"
_LOCK_MESSAGES = {
    "LockRequest": ["bytes name", "int64 lease"],
    "LockResponse": [_HEADER, "bytes key"],
    "UnlockRequest": ["bytes key"],
    "UnlockResponse": [_HEADER],
}
_ELECTION_MESSAGES = {
    "LeaderKey": ["bytes name", "bytes key", "int64 rev", "int64 lease"],
    "CampaignRequest": ["bytes name", "int64 lease", "bytes value"],
    "CampaignResponse": [_HEADER, _LEADER],
    "ProclaimRequest": [_LEADER, "bytes value"],
    "ProclaimResponse": [_HEADER],
    "LeaderRequest": ["bytes name"],
    "LeaderResponse": [_HEADER, ".mvccpb.KeyValue kv"],
    "ResignRequest": [_LEADER],
    "ResignResponse": [_HEADER],
}
_CHANNEL_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
}


def _describe_service(package, name, messages, methods):
    """Describe a service for which aetcd has no stubs. The fields of each message are numbered from 1."""
    imports = rpc_pb2.DESCRIPTOR.name, kv_pb2.DESCRIPTOR.name
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3", dependency=imports)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, (kind, field) in enumerate(map(str.split, fields), 1):
            typed = {"type": "TYPE_MESSAGE", "type_name": kind} if "." in kind else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label="LABEL_OPTIONAL", **typed)
    service = file.service.add(name=name)
    for method, stem in methods.items():
        service.method.add(name=method, input_type=f"{stem}Request", output_type=f"{stem}Response")
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString()).services_by_name[name]


_SERVICES = (
    *rpc_pb2.DESCRIPTOR.services_by_name.values(),
    _describe_service("v3lockpb", "Lock", _LOCK_MESSAGES, {"Lock": "Lock", "Unlock": "Unlock"}),
    _describe_service(
        "v3electionpb",
        "Election",
        _ELECTION_MESSAGES,
        {name: name for name in ("Campaign", "Proclaim", "Leader", "Resign")} | {"Observe": "Leader"},
    ),
)
_METHODS = {method.name: method for service in _SERVICES for method in service.methods}


def encoded(data):
    return base64.b64encode(data).decode()


def decoded(text):
    return base64.b64decode(text)


def revision_of(answer):
    return int(answer.get("header", {}).get("revision", 0))


class Endpoint:
    """One server. An error is an answer too, which has the key `error`. A broken JSON connection raises instead.

    `style` seeds the choice among the equivalent ways to write a request as JSON.
    """

    def __init__(self, url, *, timeout=TIMEOUT, needs_leader=False):
        self._address, self._timeout, self._needs_leader = urlsplit(url).netloc, timeout, needs_leader
        self._channel = grpc.insecure_channel(self._address, list(_CHANNEL_OPTIONS.items()))
        self._metadata = [("hasleader", "true")] if needs_leader else []
        self._idle = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()
        for connection in self._idle:
            connection.close()

    def call(self, method, request, protocol=GRPC, style=0):
        if method == "LeaseKeepAlive":
            with self.open(method, request, protocol, style) as stream:
                return stream.receive()
        if protocol == JSON:
            return self._call_as_json(method, request, style)
        stub, request_class = self._stub(self._channel.unary_unary, method)
        try:
            return _as_document(stub(request_class(**request), self._timeout, self._metadata))
        except grpc.RpcError as error:
            return _as_error(error)

    def open(self, method, request=None, protocol=GRPC, style=0):
        """Start a stream. As JSON it carries one request, because etcd reads no more once it has begun to answer."""
        if protocol == JSON:
            connection = http.client.HTTPConnection(self._address, timeout=self._timeout)
            self._post(connection, method, request, style)
            connection.sock.settimeout(None)
            return _JsonStream(connection)
        stream = _GrpcStream(*self._stub(self._channel.stream_stream, method), self._metadata)
        if request is not None:
            stream.send(request)
        if method == "Observe":
            stream.end_requests()
        return stream

    def _stub(self, kind, name):
        method = _METHODS[name]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        path = f"/{method.containing_service.full_name}/{name}"
        return kind(path, request.SerializeToString, response.FromString), request

    def _call_as_json(self, method, request, style):
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = http.client.HTTPConnection(self._address, timeout=self._timeout)
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            self._post(connection, method, request, style)
            response = connection.getresponse()
            answer = _with_status(json.loads(response.read()), response)
            on_error.pop_all()
        self._idle.append(connection)
        return answer

    def _post(self, connection, method, request, style):
        random = Random(style)
        path = f"/{random.choice(['v3', 'v3beta'])}/{random.choice(_JSON_PATHS[method])}"
        headers = {"Grpc-Metadata-hasleader": "true"} if self._needs_leader else {}
        connection.request("POST", path, json.dumps(_as_json(request, random)).encode(), headers)


def _as_json(value, random):
    match value:
        case dict():
            return {_spelt(name, random): _as_json(each, random) for name, each in value.items()}
        case list():
            return [_as_json(each, random) for each in value]
        case bytes():
            return encoded(value)
        case bool():
            return value
        case enum.IntEnum():
            return random.choice([value.name, value.value])
    return random.choice([value, str(value)])


def _spelt(name, random):
    first, *others = name.split("_")
    return random.choice([name, first + "".join(map(str.title, others))])


def _as_document(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _as_error(error):
    return {"error": error.details(), "code": error.code().value[0]}


def _with_status(document, response):
    return document if response.status == 200 else {**document, "http_status": response.status}


class _Stream:
    """A thread reads the responses as they come. The end of the stream is a last response, which has `error`."""

    def __init__(self):
        self._responses = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def receive(self, timeout=TIMEOUT):
        """Return the next response, or None if there is none in time."""
        with contextlib.suppress(queue.Empty):
            return self._responses.get(timeout=timeout)
        return None

    def close(self):
        self._interrupt()
        self._reader.join()


class _GrpcStream(_Stream):
    def __init__(self, stub, request_class, metadata):
        self._requests, self._request_class = queue.SimpleQueue(), request_class
        self._call = stub(iter(self._requests.get, None), metadata=metadata)
        super().__init__()

    def send(self, request):
        self._requests.put(self._request_class(**request))

    def end_requests(self):
        self._requests.put(None)

    def _interrupt(self):
        self._call.cancel()
        self.end_requests()

    def _read(self):
        try:
            for response in self._call:
                self._responses.put(_as_document(response))
            self._responses.put({"error": "the stream has ended"})
        except grpc.RpcError as error:
            self._responses.put(_as_error(error))


class _JsonStream(_Stream):
    def __init__(self, connection):
        self._connection, self._socket = connection, connection.sock
        super().__init__()

    def _interrupt(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self):
        with contextlib.closing(self._connection), contextlib.suppress(OSError, http.client.HTTPException):
            response = self._connection.getresponse()
            for line in response:
                if line.endswith(b"\n"):
                    document = json.loads(line)
                    self._responses.put(_with_status(document if "error" in document else document["result"], response))
        self._responses.put({"error": "the stream has ended"})
