"""The server side of a request: decodes it, calls a handler, and encodes the result or the error."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Union

import msgspec

from statemachine.kernel import errors
from statemachine.kernel.batch import Outcome, failure
from statemachine.protocol.requests.cluster import AnyRequest
from statemachine.protocol.requests.runner_commands import LEGACY_REQUESTS, RunnerCommand
from statemachine.version import VERSION
from transports.channel import MALFORMED

Handler = Callable[[AnyRequest], Awaitable[object]]

_decode_request = msgspec.msgpack.Decoder(Union[AnyRequest, RunnerCommand, *LEGACY_REQUESTS]).decode
_encode = msgspec.msgpack.Encoder().encode


async def answer(handler: Handler, body: msgspec.Raw) -> Outcome:
    """Decode a request that `rpc.ask` has sent, and return the outcome of calling `handler` with it."""
    try:
        request = _decode_request(body)
    except MALFORMED as error:
        advice = f"It runs raftctl {VERSION}. If the sender runs a later release, upgrade the node."
        return failure(
            errors.Invalid(f"the node does not understand the request: {error}.\n{advice}", code="unknown_request")
        )
    try:
        return errors.OK, _encode(await handler(request))
    except errors.Error as error:
        return failure(error)
    except Exception as error:  # This is a bug. The link closes, so the sender treats the outcome as unknown.
        message = f"could not answer {type(request).__name__}"
        asyncio.get_running_loop().call_exception_handler({"message": message, "exception": error})
        raise
