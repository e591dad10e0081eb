"""Watches through etcd's API: large transactions, slow clients, progress, and the gateway's streams."""

import base64
import json

import psutil
import pytest

from raftctl.api.etcd.services import watch
from tests.system.etcd.client import Etcd
from tests.system.etcd.processes import front_end_of

LARGE = bytes(2**20)


def test_a_transaction_larger_than_a_page_arrives_in_one_response_or_in_marked_fragments(etcd, prefix):
    names = [prefix + b"%d" % number for number in range(6)]
    for name in names:
        etcd.put(name, LARGE)
    whole, split = (
        etcd.watch(prefix, range_end=prefix + b"\xff", prev_kv=True, fragment=flag) for flag in (False, True)
    )

    revision = etcd.call("DeleteRange", key=prefix, range_end=prefix + b"\xff").header.revision

    events = next(whole).events
    assert [(each.kv.key, each.kv.mod_revision, each.prev_kv.value) for each in events] == [
        (name, revision, LARGE) for name in names
    ]
    fragments = [next(split)]
    while fragments[-1].fragment:
        fragments.append(next(split))
    assert len(fragments) > 2
    assert [event for each in fragments for event in each.events] == list(events)


def test_requested_progress_follows_every_earlier_event_and_precedes_every_later_one(etcd, prefix):
    stream, written = etcd.watch(prefix + b"quiet"), []
    stream.send(create_request={"key": prefix})
    assert next(stream).created
    seen = []
    for _ in range(20):
        pending = [etcd.start("Put", key=prefix, value=bytes(20_000)) for _ in range(5)]
        asked_at = etcd.put(prefix + b"elsewhere")
        stream.send(progress_request={})
        written += sorted(each.result().header.revision for each in pending)
        while (response := next(stream)).events:
            seen += [event.kv.mod_revision for event in response.events]

        assert (response.watch_id, response.header.revision >= asked_at) == (-1, True)
        assert seen == [revision for revision in written if revision <= response.header.revision]


@pytest.mark.thorough
def test_a_quiet_watch_that_asks_for_it_is_told_of_progress(etcd, prefix):
    stream = etcd.watch(prefix + b"without")
    stream.send(create_request={"key": prefix + b"with", "progress_notify": True, "watch_id": 7})
    assert next(stream).created
    revision = etcd.put(prefix)

    notice = next(stream)

    assert (notice.watch_id, list(notice.events), notice.header.revision >= revision) == (7, [], True)


def test_the_gateway_streams_a_line_for_each_response_and_goes_on_after_the_last_request(etcd, prefix):
    connection, names = etcd.http(), [base64.b64encode(prefix + end).decode() for end in (b"a", b"b")]
    body = json.dumps({"create_request": {"key": names[0]}}) + json.dumps({"createRequest": {"key": names[1]}})
    connection.request("POST", "/v3beta/watch", body)
    lines = (json.loads(line)["result"] for line in connection.getresponse())
    assert [next(lines)["created"] for _ in names] == [True, True]

    revision = etcd.put(prefix + b"b")

    kv = {"key": names[1], "create_revision": str(revision), "mod_revision": str(revision), "version": "1"}
    assert {name: value for name, value in next(lines).items() if name != "header"} == {
        "watch_id": "1",
        "events": [{"kv": kv}],
    }
    connection.close()


@pytest.mark.thorough
def test_a_client_that_does_not_read_costs_bounded_memory_and_then_catches_up_or_is_told_it_fell_behind(cluster):
    node = cluster.add("--etcd", "http://127.0.0.1:0")
    with Etcd(node.etcd_url) as etcd:
        stalled = {}
        for key in (b"kept", b"dropped"):
            (connection := etcd.http()).request("POST", "/v3/watch", json.dumps(_creation(key)))
            stalled[key] = (json.loads(line)["result"] for line in connection.getresponse())
            assert next(stalled[key])["created"]
        front_end = psutil.Process(front_end_of(node))
        before = front_end.memory_info().rss

        dropped = [etcd.put(b"dropped", LARGE) for _ in range(150)]
        kept = [etcd.put(b"kept", LARGE) for _ in range(40)]

        assert front_end.memory_info().rss - before < 20 * watch._MAX_UNSENT
        seen = []
        while len(seen) < len(kept):
            seen += [int(event["kv"]["mod_revision"]) for event in next(stalled[b"kept"])["events"]]
        assert seen == kept
        seen.clear()
        while "canceled" not in (response := next(stalled[b"dropped"])):
            seen += [int(event["kv"]["mod_revision"]) for event in response["events"]]
        assert seen == dropped[: len(seen)]
        assert next(etcd.watch(b"kept", start_revision=int(response["compact_revision"]))).events


@pytest.mark.thorough
def test_one_caller_can_have_more_watches_than_one_link_to_the_manager_carries(etcd, prefix):
    streams = [etcd.stream("Watch") for _ in range(4)]
    for stream in streams:
        for _ in range(4500):
            stream.send(create_request={"key": prefix})
        assert all(next(stream).created for _ in range(4500))

    etcd.put(prefix)

    for stream in streams:
        assert sorted(response.watch_id for _ in range(4500) if (response := next(stream)).events) == [*range(4500)]


def _creation(key):
    return {"create_request": {"key": base64.b64encode(key).decode()}}
