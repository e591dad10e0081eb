"""Makes a write with an `Idempotency-Key` header take effect once. `statemachine/model/idempotency.py` says how."""

import contextlib
import hashlib
import re
from collections import Counter
from dataclasses import replace
from http import HTTPStatus
from typing import Any, Self

import msgspec
from litestar.datastructures import Headers
from litestar.types import ASGIApp, Message, Receive, Scope, Send

import statemachine as sm
from raftctl.api.http.access import visitor_of
from statemachine.client.rpc.client import Caller
from statemachine.kernel import blobs
from statemachine.kernel.batch import Call, Proposal, unwrap
from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.errors import ClientLapsed
from statemachine.model import idempotency
from statemachine.model.kv import closing, sessions
from statemachine.protocol.requests.store import Submit

KEY_PATTERN = "^[ -~]{1,255}$"
UNKEYED = "unkeyed"
"""A handler with this option ignores the header, because it changes nothing or its response is a secret."""
_ALWAYS_SENT = blobs.write.name, sessions.renew.name, closing.close.name
"""The commands that are safe to repeat, and whose earlier effect may have lapsed."""


class _KeyedCaller(Caller):
    """A caller whose commands are the same requests in each attempt: the nth call of a command has a fixed number."""

    _plain: Caller
    _client: str
    _calls: Counter[str]

    @classmethod
    def of(cls, caller: Caller, client: str) -> Self:
        keyed = cls.__new__(cls)
        vars(keyed).update(vars(caller))  # It shares the connection, as the result of `Caller.options` does.
        keyed._plain, keyed._client, keyed._calls = caller, client, Counter()
        keyed.nonce = lambda: _digest(client)[:16]
        return keyed

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if command.name in _ALWAYS_SENT:
            return await self._plain.call(command, *args, **kwargs)
        self._calls[command.name] += 1
        call = Call(command.name, command.pack(*args, **kwargs))
        call.sequence = int(_digest(command.name, self._calls[command.name])[:12], 16) + 1
        try:
            (outcome,) = await self.request(Submit(Proposal([call], self._client)))
            return command.unpack_result(unwrap(outcome))
        except (sm.Unavailable, ClientLapsed) as error:
            raise sm.OutcomeUnknown(f"{error}. Repeat the request with the same Idempotency-Key.") from None


def middleware(app: ASGIApp) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers.from_scope(scope).get("idempotency-key")
        if given is None or scope.get("method") == "GET" or UNKEYED in scope["route_handler"].opt:
            await app(scope, receive, send)
        else:
            await _answer_once(app, scope, receive, send, given)

    return answer


async def _answer_once(app: ASGIApp, scope: Scope, receive: Receive, send: Send, given: str) -> None:
    if not re.fullmatch(KEY_PATTERN, given):
        raise sm.Invalid("an Idempotency-Key is from 1 to 255 printable ASCII characters")
    visitor, headers = visitor_of(scope), Headers.from_scope(scope)
    caller, key = visitor.caller, _digest(visitor.user.key, given)
    target = scope.get("method"), scope["raw_path"], scope["query_string"]
    fingerprint = _digest(*target, headers.get("if-match"), headers.get("if-none-match"), scope["state"]["body"])
    request = await caller.call(idempotency.claim, key, fingerprint, caller.nonce())
    if (response := request.response) is None:
        keyed = _KeyedCaller.of(caller, request.client)
        scope["state"]["visitor"] = replace(visitor, caller=keyed, cluster=sm.AsyncCluster(keyed))
        response = await _captured(app, scope, receive)
        if response.status < HTTPStatus.INTERNAL_SERVER_ERROR and response.size <= idempotency.MAX_RESPONSE:
            with contextlib.suppress(sm.Error):  # A later attempt then works it out again, from the commands' results.
                response = await caller.call(idempotency.finish, key, response)
    extra = {"etag": response.etag, "idempotent-replayed": "true" if request.response else None}
    extra |= {"content-type": "application/json", "content-length": str(len(response.body))}
    encoded = [(name.encode(), value.encode()) for name, value in extra.items() if value]
    await send({"type": "http.response.start", "status": response.status, "headers": encoded})
    await send({"type": "http.response.body", "body": response.body, "more_body": False})


async def _captured(app: ASGIApp, scope: Scope, receive: Receive) -> idempotency.Response:
    sent: list[Any] = []

    async def capture(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, capture)
    start, *parts = sent
    body = b"".join(part["body"] for part in parts)
    return idempotency.Response(int(start["status"]), body, Headers(start["headers"]).get("etag"))


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()
