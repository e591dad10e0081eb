"""The same stream of watches on etcd and on raftctl, and the comparison of what each watch has delivered.

Events arrive at any time, so they are compared only once both streams are known to have delivered everything.
"""

from collections import defaultdict

from tests.system.etcd import differences
from tests.system.etcd.protocols import GRPC, JSON, revision_of

MARKER = {"key": b"marker"}
_MARKER_ID = 10**9
_MAX_FRAGMENT = 2 * 2**20


class _Side:
    """Sorts one stream's responses into each watch's events, and the responses that answer a request."""

    def __init__(self, pair, stream):
        self._pair, self.stream = pair, stream
        self.events, self.compactions = defaultdict(list), {}
        self.may_fragment = set()
        self._unfinished, self._last_revision = defaultdict(list), {}

    def next_answer(self):
        while (response := self._read()) is None:
            pass
        if response.get("created") and not response.get("canceled"):
            self._last_revision[_id_of(response)] = 0
        return response

    def read_until(self, condition):
        while not condition():
            self._pair.require((response := self._read()) is None, "a response answers no request", response=response)

    def _read(self):
        response = self.stream.receive()
        self._pair.require(response and "error" not in response, "a stream is silent or has ended", response=response)
        if "events" in response:
            self._add_events(_id_of(response), response)
        elif "compact_revision" in response:
            self.compactions[_id_of(response)] = response
        else:
            return response
        return None

    def _add_events(self, watch_id, response):
        require, events = self._pair.require, response["events"]
        if watch_id in self.may_fragment:
            size = sum(len(event.get(part, {}).get("value", "")) for event in events for part in ("kv", "prev_kv"))
            require(len(events) == 1 or size * 3 // 4 <= _MAX_FRAGMENT, "a large response is not in fragments")
        self._unfinished[watch_id] += events
        if response.get("fragment"):
            require(watch_id in self.may_fragment, "a watch gets fragments without asking", watch=watch_id)
            self._pair.figures["fragments"] += 1
            return
        events = self._unfinished.pop(watch_id)
        first, last = (int(event["kv"]["mod_revision"]) for event in (events[0], events[-1]))
        require(watch_id in self._last_revision, "events come before their watch is created", response=response)
        require(first > self._last_revision[watch_id], "a transaction's events are not together", response=response)
        require(revision_of(response) >= last, "a header is behind its events", response=response)
        self._last_revision[watch_id] = last
        self.events[watch_id] += events


def _id_of(response):
    return int(response.get("watch_id", 0))


class WatchPair:
    """One gRPC stream on each side. Some of its watches are also made through the JSON gateway, a stream for each."""

    def __init__(self, pair):
        self._pair = pair
        self._sides = [_Side(pair, endpoint.open("Watch")) for endpoint in (pair.etcd, pair.ours)]
        self.watches = {}
        """For each watch's ID, its request and the revision of the last compaction before it."""
        self._as_json = {}

    def close(self):
        for sides in (self._sides, *self._as_json.values()):
            for side in sides:
                side.stream.close()

    def create(self, request, compacted, *, also_as_json=False):
        answer = self._ask({"create_request": request})
        if not answer.get("canceled"):
            self.watches[_id_of(answer)] = request, compacted
            for side in self._sides:
                (side.may_fragment.add if request.get("fragment") else side.may_fragment.discard)(_id_of(answer))
        if also_as_json:
            self._create_as_json(request, None if answer.get("canceled") else _id_of(answer))

    def cancel(self, watch_id):
        """Cancel a watch whose events have all been compared. An unknown ID must get no answer."""
        request = {"cancel_request": {"watch_id": watch_id}}
        (self._ask if self.watches.pop(watch_id, None) else self._send)(request)
        for side in self._as_json.pop(watch_id, ()):
            side.stream.close()

    def watch_the_marker(self):
        """Watch the marker from its latest write, which must be the latest of all."""
        self.create(MARKER | {"start_revision": self._pair.revision, "watch_id": _MARKER_ID}, 0)

    def await_marker(self, writes):
        """Wait until etcd has sent this many writes of the marker.

        etcd serves all the watches that start in the past together, every 100 ms. So after the marker's first event no
        watch is behind, and the event of a further write comes after all others. A request for progress would not do,
        as etcd 3.4.23 answers it ahead of pending events. 3.5.21 does not, and `compare` requires the same of raftctl.
        """
        theirs = self._sides[0]
        theirs.read_until(lambda: len(theirs.events[_MARKER_ID]) >= writes)

    def compare(self):
        """Compare what each watch has delivered, up to the answer to a request for progress."""
        self._ask({"progress_request": {}})
        for watch_id, (request, compacted) in self.watches.items():
            if sides := self._as_json.get(watch_id):
                for side, twin in zip(sides, self._sides, strict=True):
                    self._catch_up(side, len(twin.events[watch_id]), watch_id in twin.compactions)
                self._compare_watch(sides, request.get("watch_id", 0), request, compacted)
            self._compare_watch(self._sides, watch_id, request, compacted)
        for side in self._sides:
            self._pair.require(not any(side.events.values()), "there are events for no watch", events=side.events)
        self.cancel(_MARKER_ID)

    def _create_as_json(self, request, twin_id):
        opening = self._pair.prepare("Watch", {"create_request": request}, JSON, how="open")
        sides = [_Side(self._pair, open_stream()) for open_stream in opening]
        self._pair.compare("Watch", request, *(side.next_answer() for side in sides))
        for side in sides:
            if twin_id is None:
                side.stream.close()
            elif request.get("fragment"):
                side.may_fragment.add(request.get("watch_id", 0))
        if twin_id is not None:
            self._as_json[twin_id] = sides

    def _catch_up(self, side, events, is_compacted):
        side.read_until(lambda: sum(map(len, side.events.values())) >= events and len(side.compactions) >= is_compacted)

    def _compare_watch(self, sides, watch_id, request, compacted):
        theirs, ours = (side.events.pop(watch_id, []) for side in sides)
        events = differences.comparable_events(theirs, self._pair.as_etcd(ours), compacted)
        self._pair.require_equal(f"the events of the watch {request}", *events)
        self._pair.figures["events"] += len(theirs)
        self._pair.compare("Watch", request, *(side.compactions.pop(watch_id, {}) for side in sides))

    def _send(self, request):
        for side, each in zip(self._sides, (request, self._pair.count("Watch", request, GRPC)), strict=True):
            side.stream.send(each)

    def _ask(self, request):
        self._send(request)
        theirs, ours = (side.next_answer() for side in self._sides)
        self._pair.compare("Watch", request, theirs, ours)
        return theirs
