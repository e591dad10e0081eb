"""What a peer says after the greeting, damaged: requests, and Raft's messages."""

import asyncio

import msgspec
from hypothesis import example, given, settings
from msgspec.msgpack import encode

from statemachine import Invalid
from statemachine.kernel.batch import Call, Proposal
from statemachine.kernel.errors import OK, number_of
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.protocol import dispatch
from statemachine.protocol.requests import cluster as requests, store as store_requests
from statemachine.protocol.requests.admission import JoinByCode, Subject
from statemachine.raft import messages
from tests.fuzzing import DEEPLY_NESTED, bad_msgpack
from tests.statemachine.model.world import join_request

REQUESTS = [
    store_requests.Submit(Proposal([Call("app.command@1", msgspec.Raw(encode(["key", 1])), 1)], "client")),
    JoinByCode(b"secret", join_request("node"), Subject(b"public key", ("node.test",))),
    requests.Register(NodeDescription(join_request("node").address, "1.0", labels=(("zone", "east"),))),
    requests.ReadOutput("node", "task", "stdout", 0, wait=True),
    requests.GetStatus(),
]
MESSAGES = [
    messages.Append(2, 1, 10, 1, [(b"\0command", 11, 2)], 10),
    messages.Appended(2, 1, True, 11),
    messages.RequestVote(3, 2, 11),
    messages.Chunk(2, 10, 0, b"data"),
]


@settings(max_examples=200)
@given(bad_msgpack(*map(encode, REQUESTS)))
@example(b"\x82\xa1x" + DEEPLY_NESTED + encode("type") + encode("GetStatus"))
@example(encode(requests.RemoveNode("node")).replace(b"\xa4node\xa4node", b"\xa4node\xa1\xff"))
def test_any_body_reaches_the_handler_as_a_request_or_is_answered_as_invalid(body):
    handled = []

    async def handle(request):
        handled.append(isinstance(request, requests.Request))

    code, _ = asyncio.run(dispatch.answer(handle, msgspec.Raw(body)))

    assert (code, handled) in [(OK, [True]), (number_of(Invalid), [])]


@settings(max_examples=200)
@given(bad_msgpack(*map(encode, MESSAGES)))
@example(encode(["Vote", 1, msgspec.Raw(DEEPLY_NESTED)]))
def test_any_body_is_a_raft_message_or_an_error_that_the_channel_takes_for_a_malformed_frame(body):
    try:
        message = messages.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    assert message is None or messages.decode(encode(message)) == message
