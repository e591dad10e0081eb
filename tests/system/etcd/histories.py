"""The trial of linearizability: clients use three managers through etcd's API, while processes are killed and paused.

A write that is refused, for whatever reason, is taken not to have happened. Its outcome counts as unknown only if the
answer is "request timed out", or if the connection breaks. Every value is written at most once, so a refused write that
does take effect is seen.
"""

import contextlib
import http.client
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import NamedTuple

import psutil

from statemachine.testing.simulator.linearizability import Operation, find_violation
from tests.system.etcd.processes import front_end_of
from tests.system.etcd.protocols import GRPC, JSON, Endpoint, decoded, revision_of
from tests.system.etcd.random_requests import Target
from tests.system.faults.checks import assert_agreement
from tests.system.harness import eventually, is_alive

_KEYS = [b"key/1", b"key/2", b"key/3", b"key/\xff"]
_ALL = {"key": b"key/", "range_end": b"key0"}
_REQUEST_TIMEOUT = 7
"""The seconds after which the front end gives up on a request."""
_TIMED_OUT = "etcdserver: request timed out"
_REFUSALS = "etcdserver: ", "raftctl: "

FAULTS = [
    *((fault, victim) for fault in ("kill", "pause") for victim in ("leader", "follower", "front end")),
    ("pause", "majority"),
]


def kills_and_pauses(cluster, seed, faults):
    """Inject these faults in a random order. The seed fixes the faults and the clients' choices, but not timing."""
    print(f"seed {seed}")
    random = Random(seed)
    urls = [node.etcd_url for node in cluster.form(3, "--etcd", "http://127.0.0.1:0").nodes]
    first_term, started_at = cluster.leader().status().term, time.monotonic()
    with Endpoint(urls[0]) as endpoint:
        start = revision_of(endpoint.call("Range", _ALL)) + 1
    clients = [
        _Client(f"{number}", url, protocol, Random(random.random()), needs_leader=needs_leader)
        for number, (url, protocol, needs_leader) in enumerate(itertools.product(urls, (GRPC, JSON), (False, True)))
    ]
    watchers = [_Watcher(urls, protocol, start, Random(random.random())) for protocol in (GRPC, JSON)]

    with _running(watchers) as wait_for_watchers:
        with _running(clients) as wait_for_clients:
            wait_for_clients(_ten_more_successes(clients))
            for fault, victim in random.sample(faults, len(faults)):
                _inject(cluster, fault, victim, random)
                wait_for_clients(_ten_more_successes(clients))
        with Endpoint(urls[0]) as endpoint:  # This write comes after all others, even those that were given up on.
            answer = endpoint.call("Put", {"key": b"key/end"})
            assert "error" not in answer, answer
            end = revision_of(answer)
            for key in _KEYS:
                clients[0].read(endpoint, key)
        wait_for_watchers(lambda: all(watcher.position >= end for watcher in watchers))

    history = [operation for client in clients for operation in client.history]
    violation = find_violation(history)
    assert violation is None, violation
    events = [[event for event in watcher.events if event.revision < end] for watcher in watchers]
    assert events[0] == events[1], "two watches differ"
    took_effect = _check_writes(events[0], clients)
    _check_reads(events[0], clients, end)
    assert_agreement(*cluster.nodes)
    assert [node for node in cluster.nodes if "reports a fault" in node.log()] == []
    figures = sum((each.figures for each in (*clients, *watchers)), Counter(f"{v} {f}s" for f, v in faults))
    return figures + Counter(
        {
            "terms": cluster.leader().status().term - first_term,
            "operations checked": len(history),
            "unknown writes that took effect": took_effect,
            "events checked": len(events[0]),
            "seconds": round(time.monotonic() - started_at),
        }
    )


def _ten_more_successes(clients):
    goals = {client: client.successes + 10 for client in clients}
    return lambda: all(client.successes >= goal for client, goal in goals.items())


def _inject(cluster, fault, victim, random):
    leader, duration = cluster.leader(), random.uniform(0.1, 3)  # On both sides of an election timeout.
    followers = [node for node in cluster.nodes if node is not leader]
    node = {"leader": leader, "follower": random.choice(followers)}.get(victim) or random.choice(cluster.nodes)
    match fault, victim:
        case "pause", "majority":
            # The leader has the longest log, so it wins again when one follower is back. It then commits the writes
            # for which it had no quorum, after their clients have been answered. The later writes are refused.
            with _paused(followers[0].pid):
                with _paused(followers[1].pid):
                    time.sleep(_REQUEST_TIMEOUT + 1)
                cluster.leader([leader, followers[1]])
        case "pause", _:
            with _paused(front_end_of(node) if victim == "front end" else node.pid):
                time.sleep(duration)
        case "kill", "front end":
            (process := psutil.Process(front_end_of(node))).kill()
            eventually(lambda: not is_alive(process.pid))
        case "kill", _:
            node.kill()
            time.sleep(duration / 2)
            cluster.start(node)


@contextlib.contextmanager
def _paused(pid):
    (process := psutil.Process(pid)).suspend()
    try:
        yield
    finally:
        process.resume()


@contextlib.contextmanager
def _running(workers):
    """Run each worker on a thread. Yield a function that waits for a condition, or raises a worker's failure."""
    stop = threading.Event()

    def wait_until(condition):
        eventually(lambda: [run.result() for run in runs if run.done()] or condition())

    with ThreadPoolExecutor(len(workers)) as pool:
        runs = [pool.submit(worker.run, stop) for worker in workers]
        try:
            yield wait_until
        finally:
            stop.set()
            for run in runs:
                run.result()


class _Event(NamedTuple):
    """A write of one key. A deletion's value is None, as is the previous value of a key that was absent."""

    revision: int
    key: bytes
    value: bytes | None
    previous: bytes | None


def _value_of(entry):
    return decoded(entry["value"]) if entry and "value" in entry else None


class _Client:
    """Calls one manager in one protocol, and records what it is told."""

    def __init__(self, name, url, protocol, random, *, needs_leader):
        self._url, self._protocol, self._random, self._needs_leader = url, protocol, random, needs_leader
        self._values = (f"{name}.{number}".encode() for number in itertools.count())
        self._last_seen, self._is_answered = {}, True
        self.history, self.figures, self.successes = [], Counter(), 0
        self.committed, self.unknown = [], []
        """The acknowledged transactions as (revision, writes), and the writes of those whose outcome is unknown."""
        self.reads = []
        """What each read has shown, as (its header's revision, a value or None for each key)."""

    def run(self, stop):
        steps = self.read, self._read_all, self._put, self._put_two, self._swap, self._delete
        with Endpoint(self._url, timeout=2 * _REQUEST_TIMEOUT, needs_leader=self._needs_leader) as endpoint:
            while not stop.wait(0.005):
                # Reading until the server is back keeps the unknown writes few, and each could hide a fault.
                (step,) = self._random.choices(steps, (4, 2, 2, 1, 3, 1)) if self._is_answered else (self.read,)
                step(endpoint, self._random.choice(_KEYS))

    def read(self, endpoint, key):
        self._read(endpoint, {"key": key}, [key])

    def _read_all(self, endpoint, _):
        self._read(endpoint, _ALL, _KEYS)

    def _read(self, endpoint, request, keys):
        answer, times = self._call(endpoint, "Range", request, [])
        if answer:
            found = {decoded(entry["key"]): _value_of(entry) for entry in answer.get("kvs", ())}
            self.reads.append((revision_of(answer), shown := {key: found.get(key) for key in keys}))
            self.history += (Operation(key, "read", value, *times) for key, value in shown.items())
            self._last_seen |= shown

    def _put(self, endpoint, key):
        put = {"key": key, "value": next(self._values)}
        self._write(endpoint, "Put", put, [put])

    def _put_two(self, endpoint, _):
        puts = [{"key": key, "value": next(self._values)} for key in self._random.sample(_KEYS, 2)]
        self._write(endpoint, "Txn", {"success": [{"request_put": put} for put in puts]}, puts)

    def _write(self, endpoint, method, request, puts):
        writes = [(put["key"], put["value"]) for put in puts]
        answer, times = self._call(endpoint, method, request, writes)
        if times:
            self.history += (Operation(key, "write", value, *times) for key, value in writes)
        if answer:
            self.committed.append((revision_of(answer), writes))
            self._last_seen.update(writes)

    def _swap(self, endpoint, key):
        expected, value = self._last_seen.get(key), next(self._values)
        compare = {"target": Target.VALUE, "value": expected} if expected else {"target": Target.CREATE}
        request = {
            "compare": [compare | {"key": key}],
            "success": [{"request_put": {"key": key, "value": value}}],
            "failure": [{"request_range": {"key": key}}],
        }
        answer, times = self._call(endpoint, "Txn", request, [(key, value)])
        if times:
            succeeded = not answer or answer.get("succeeded", False)
            self.history.append(Operation(key, "swap", value, *times, expected, succeeded))
        if answer and succeeded:
            self.committed.append((revision_of(answer), [(key, value)]))
        elif answer:
            value = _value_of(answer["responses"][0]["response_range"].get("kvs", [None])[0])
            self.history.append(Operation(key, "read", value, *times))
            self.reads.append((revision_of(answer), {key: value}))
        self._last_seen[key] = value

    def _delete(self, endpoint, key):
        answer, times = self._call(endpoint, "DeleteRange", {"key": key, "prev_kv": True}, [(key, None)])
        if answer:
            previous = _value_of(answer.get("prev_kvs", [None])[0])
            self.history.append(Operation(key, "swap", None, *times, previous))
            self.committed += [(revision_of(answer), [(key, None)])] if previous else []
        elif times:
            self.history.append(Operation(key, "write", None, *times))

    def _call(self, endpoint, method, request, writes):
        """Return the answer if the call succeeded, and unless it was refused its start and end, which may be None."""
        start = time.monotonic()
        try:
            answer = endpoint.call(method, request, self._protocol, self._random.getrandbits(32))
        except (OSError, http.client.HTTPException) as error:
            answer = {"error": repr(error)}
        error, end = answer.get("error"), time.monotonic()
        is_refused = error is not None and error.startswith(_REFUSALS) and error != _TIMED_OUT
        self._is_answered = error is None or is_refused
        if error is None:
            self.successes += 1
            self.figures[f"calls answered as {self._protocol}"] += 1
            return answer, (start, end)
        if writes:
            cause = repr(error) if error.startswith(_REFUSALS) else "a broken connection"
            self.figures[f"writes ended with {cause}"] += 1
            self.unknown += [] if is_refused else [writes]
        time.sleep(0.05)
        return None, None if is_refused else (start, None)


class _Watcher:
    """Watches the keys, and resumes at a random manager when its stream breaks, and every few seconds.

    As etcd's clients do, it resumes after its last event or progress notice.
    """

    def __init__(self, urls, protocol, start, random):
        self._urls, self._protocol, self._random = urls, protocol, random
        self.position, self.events, self.figures = start - 1, [], Counter()

    def run(self, stop):
        while not stop.wait(0.05):
            request = _ALL | {"start_revision": self.position + 1, "prev_kv": True, "progress_notify": True}
            with (
                contextlib.suppress(OSError),
                Endpoint(self._random.choice(self._urls), needs_leader=self._random.random() < 0.5) as endpoint,
                endpoint.open("Watch", {"create_request": request}, self._protocol) as stream,
            ):
                self._follow(stream, time.monotonic() + self._random.uniform(0.5, 4), stop)

    def _follow(self, stream, deadline, stop):
        while time.monotonic() < deadline and not stop.is_set():
            if self._protocol == GRPC and self._random.random() < 0.2:
                stream.send({"progress_request": {}})
            if (response := stream.receive(timeout=0.1)) is None:
                continue
            if "error" in response:
                return
            assert not response.get("canceled"), response
            if response.get("created"):
                self.figures["watches resumed"] += 1
            elif "events" in response:
                self._add(response["events"])
            else:
                assert revision_of(response) >= self.position, f"progress goes back from {self.position}: {response}"
                self.position = revision_of(response)
                self.figures["progress notices"] += 1

    def _add(self, events):
        revisions = [int(event["kv"]["mod_revision"]) for event in events]
        assert revisions == sorted(revisions), f"events are out of order: {events}"
        assert revisions[0] > self.position, f"an event comes after revision {self.position} was complete: {events}"
        for revision, event in zip(revisions, events, strict=True):
            values = _value_of(event["kv"]), _value_of(event.get("prev_kv"))
            self.events.append(_Event(revision, decoded(event["kv"]["key"]), *values))
        self.position = revisions[-1]


def _check_writes(events, clients):
    """The events must be each acknowledged write at its revision, and some unknown writes. Return how many."""
    watched = {
        revision: [(event.key, event.value) for event in transaction]
        for revision, transaction in itertools.groupby(events, lambda event: event.revision)
    }
    for revision, writes in (each for client in clients for each in client.committed):
        assert watched.pop(revision, None) == writes, f"the watch does not show {writes} at revision {revision}"
    unknown = Counter(tuple(writes) for client in clients for writes in client.unknown)
    unexplained = Counter(map(tuple, watched.values())) - unknown
    assert not unexplained, f"these writes were refused, or took effect twice: {list(unexplained)}"
    return len(watched)


def _check_reads(events, clients, end):
    """Each event must follow from the one before, and each read must show all keys as they were at its revision."""
    state, remaining = dict.fromkeys(_KEYS), events[::-1]
    reads = sorted((read for client in clients for read in client.reads), key=lambda read: read[0])
    for revision, shown in [*reads, (end, {})]:
        while remaining and remaining[-1].revision <= revision:
            event = remaining.pop()
            assert event.previous == state[event.key], f"the watch has a gap before {event}"
            state[event.key] = event.value
        assert shown.items() <= state.items(), f"a read at revision {revision} shows {shown}, and the watch {state}"
