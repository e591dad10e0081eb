"""A small client of etcd's API, over grpcio and over the JSON gateway."""

import http.client
import json
import queue
import ssl
from urllib.parse import urlsplit

import grpc
import pytest

from raftctl.api.etcd.methods import METHODS
from statemachine.protocol.etcd import pb
from tests.system.harness import TIMEOUT

_METHODS = {method.grpc_path.rpartition("/")[2]: method for method in METHODS}
_RESPONSES = {
    "LeaseGrant": pb.LeaseResponse,
    "LeaseKeepAlive": pb.LeaseResponse,
    "Observe": pb.LeaderResponse,
    "Check": pb.HealthCheckResponse,
}


class Etcd:
    """One connection to a URL. `pem` is a folder with `ca.crt` and, unless a `token` is given, a user's files."""

    def __init__(self, url, pem=None, *, token=None, with_certificate=True, metadata=()):
        self.url, self._pem = urlsplit(url), pem
        self._is_certified = bool(pem and with_certificate and not token)
        self.metadata = (*metadata, *([("token", token)] if token else []))
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        options.append(("grpc.use_local_subchannel_pool", 1))
        if pem:
            names = ("ca.crt", "user.key", "user.crt") if self._is_certified else ("ca.crt",)
            credentials = grpc.ssl_channel_credentials(*((pem / name).read_bytes() for name in names))
            self._channel = grpc.secure_channel(self.url.netloc, credentials, options)
        else:
            self._channel = grpc.insecure_channel(self.url.netloc, options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def start(self, name, /, **fields):
        """Begin a call, and return its future."""
        call = self._channel.unary_unary(*_signature(name))
        return call.future(_METHODS[name].request(**fields), timeout=TIMEOUT, metadata=self.metadata)

    def call(self, name, /, **fields):
        return self.start(name, **fields).result()

    def fails(self, method, /, **fields):
        """Make a call that must fail, and return the name of its status code and its message."""
        with pytest.raises(grpc.RpcError) as raised:
            self.call(method, **fields)
        return status_of(raised.value)

    def put(self, key, value=b"", **fields):
        return self.call("Put", key=key, value=value, **fields).header.revision

    def get(self, key, range_end=b"", **fields):
        return {each.key: each.value for each in self.call("Range", key=key, range_end=range_end, **fields).kvs}

    def stream(self, name):
        return Stream(self._channel.stream_stream(*_signature(name)), _METHODS[name].request, self.metadata)

    def watch(self, key, **fields):
        """Open a stream with one watch, which has been created."""
        stream = self.stream("Watch")
        stream.send(create_request={"key": key, **fields})
        assert (created := next(stream)).created and not created.canceled, created
        return stream

    def http(self):
        if not self._pem:
            return http.client.HTTPConnection(self.url.netloc, timeout=TIMEOUT)
        context = ssl.create_default_context(cafile=self._pem / "ca.crt")
        if self._is_certified:
            context.load_cert_chain(self._pem / "user.crt", self._pem / "user.key")
        return http.client.HTTPSConnection(self.url.netloc, timeout=TIMEOUT, context=context)

    def request(self, path, body=None, headers=()):
        """Send a POST, or without a body a GET, and return the status and the answer, decoded if it is JSON."""
        connection = self.http()
        try:
            encoded = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, encoded, dict(headers))
            response = connection.getresponse()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()
        finally:
            connection.close()


class Stream:
    """A call in both directions. Iterate over it for the responses."""

    def __init__(self, call, request, metadata):
        self._request, self._requests = request, queue.Queue()
        self._responses = call(iter(self._requests.get, None), timeout=TIMEOUT, metadata=metadata)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._responses)

    def send(self, **fields):
        self._requests.put(self._request(**fields))

    def finish_sending(self):
        self._requests.put(None)

    def ending(self):
        """Read on until the stream fails, and return the responses before that, and its status."""
        seen = []
        with pytest.raises(grpc.RpcError) as raised:
            seen.extend(self)
        return seen, status_of(raised.value)


def status_of(error):
    return error.code().name, error.details()


def _signature(name):
    response = _RESPONSES.get(name) or getattr(pb, f"{name}Response", pb.HeaderResponse)
    return f"/{_METHODS[name].grpc_path}", lambda request: request.SerializeToString(), response.FromString
