"""What a manager does when a later release adds a message, a request or a field."""

import msgspec

from statemachine.protocol.requests import cluster as requests
from statemachine.raft import messages
from tests.errors import raises_code
from tests.statemachine.simulated import followers


def channel_from_the_leader(cluster):
    return cluster.leader().member.peers.channel(followers(cluster)[0].member.engine.me)


def test_an_unknown_raft_message_costs_no_link(cluster):
    channel = channel_from_the_leader(cluster)

    cluster.leader().loop.call(channel.notify, ["Later", 1, "more"])
    cluster.world.run(1)

    assert not channel.link.closed.done()


def test_a_field_at_the_end_of_a_raft_message_is_passed_over():
    assert messages.decode(msgspec.msgpack.encode(["Vote", 7, "later"])) == messages.Vote(7)


def test_an_unknown_request_is_refused_with_advice_and_costs_no_link(cluster):
    class Later(requests.Request[None], tag="Later"):
        pass

    channel = channel_from_the_leader(cluster)

    with raises_code("unknown_request"):
        cluster.leader().loop.complete(requests.ask(channel, Later()))
    assert not channel.link.closed.done()


def test_an_unknown_field_of_a_request_is_passed_over(cluster):
    class Digest(requests.Request[str], tag="Digest"):
        index: int
        later: bool

    leader = cluster.leader()
    index, digest = leader.member.store.index, leader.member.store.state.digest

    assert leader.loop.complete(requests.ask(channel_from_the_leader(cluster), Digest(index, True))) == digest


def test_an_answer_that_cannot_be_read_leaves_the_outcome_unknown(cluster):
    class Digest(requests.Request[int], tag="Digest"):
        index: int

    leader = cluster.leader()

    with raises_code("unreadable_answer"):
        leader.loop.complete(requests.ask(channel_from_the_leader(cluster), Digest(leader.member.store.index)))
