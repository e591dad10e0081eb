"""The differential trial: a seeded sequence of steps, each of which sends the same requests to etcd and to raftctl."""

import contextlib
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.system.etcd import differences
from tests.system.etcd.pair import Pair
from tests.system.etcd.protocols import Endpoint, decoded
from tests.system.etcd.random_requests import CHOSEN_LEASES, LONG_TTL, TO_THE_END, Requests
from tests.system.etcd.watch_pair import MARKER, WatchPair
from tests.system.harness import TIMEOUT, eventually
from tests.system.imports.rigs import Etcd

_DEFAULT_TIMEOUTS = "--heartbeat-interval=100", "--election-timeout=1000"  # etcd's shortest TTL follows from these.
_MIB = 2**20
_MOST_WATCHES, _MOST_LEASES = 12, 8


def compare_with_etcd(cluster, seed, requests, managers):
    """Send at least this many requests to a new etcd and to the last of some new managers. Return the figures."""
    print(f"seed {seed}")
    manager = cluster.form(managers, "--etcd", "http://127.0.0.1:0").nodes[-1]
    with (
        ThreadPoolExecutor(2) as pool,
        Etcd(cluster.root / "etcd", *_DEFAULT_TIMEOUTS) as etcd,
        Endpoint(etcd.url) as theirs,
        Endpoint(manager.etcd_url) as ours,
        contextlib.closing(_Trial(theirs, ours, Random(seed), pool)) as trial,
    ):
        figures = trial.run(requests)
    assert "reports a fault" not in manager.log()
    return figures


class _Trial:
    def __init__(self, etcd, ours, random, pool):
        self._random, self._pool = random, pool
        self._pair, self._make = Pair(etcd, ours, random), Requests(random)
        self._streams = [WatchPair(self._pair) for _ in range(2)]

    def close(self):
        for stream in self._streams:
            stream.close()

    def run(self, requests):
        make, started_at = self._make, time.monotonic()
        weights = {
            self._read: 220,
            lambda: self._ask_at_random("Put", make.put()): 200,
            lambda: self._ask_at_random("DeleteRange", make.delete()): 40,
            lambda: self._ask_at_random("Txn", make.txn()): 300,
            self._use_leases: 90,
            self._watch: 35,
            self._compare_watches: 10,
            self._lock: 4,
            self._elect: 4,
            self._lock_without_a_lease: 1,
            self._grant_a_short_lease: 2,
            self._write_large_values: 0.2,
        }
        self._ask("Put", MARKER)
        self._ask("Compact", {"revision": make.revision})
        for step in weights:  # Even a short run takes each step.
            step()
        while self._pair.sent.total() < requests:
            self._random.choices(list(weights), list(weights.values()))[0]()
        self._compare_watches()
        self._ask("Range", {"key": b"\0", "range_end": TO_THE_END})

        figures = self._pair.figures + Counter(requests=self._pair.sent.total())
        for (method, protocol), count in sorted(self._pair.sent.items()):
            figures.update({f"requests to {method}": count, f"requests as {protocol}": count})
        figures["seconds"] = round(time.monotonic() - started_at)
        return figures

    def _ask(self, method, request):
        answer = self._pair.ask(method, request)
        self._make.revision = self._pair.revision
        return answer

    def _ask_at_random(self, method, request):
        return self._ask(method, differences.avoid(method, request))

    def _read(self):
        self._make.seen += self._ask_at_random("Range", self._make.range()).get("kvs", [])[:3]

    # Leases

    def _use_leases(self):
        make = self._make
        match self._random.choice(["grant", "grant", "revoke", "renew", "look", "look", "list"]):
            case "grant" if len(make.leases) < _MOST_LEASES:
                self._grant(make.grant())
            case "grant" | "revoke":
                self._revoke(make.lease())
            case "renew":
                self._ask("LeaseKeepAlive", {"ID": make.lease()})
            case "look":
                self._ask("LeaseTimeToLive", {"ID": make.lease(), "keys": make.chance(0.7)})
            case "list":
                self._ask("LeaseLeases", {})

    def _grant(self, request):
        if "ID" in (answer := self._ask("LeaseGrant", request)):
            self._make.leases.append(int(answer["ID"]))

    def _revoke(self, lease):
        if "error" not in self._ask("LeaseRevoke", {"ID": lease}):
            self._make.leases.remove(lease)

    def _grant_a_short_lease(self):
        """Both sides raise the TTL to their shortest. The lease may expire at any time, so its end is not compared."""
        self._ask("LeaseGrant", {"ID": -1000, "TTL": self._random.choice([-5, 0, 1, 2, 3])})
        for endpoint in (self._pair.etcd, self._pair.ours):
            endpoint.call("LeaseRevoke", {"ID": -1000})

    # Watches

    def _watch(self):
        make, stream = self._make, self._random.choice(self._streams)
        request = differences.avoid("Watch", make.watch())
        stream.create(request, make.compacted, also_as_json=make.chance(0.25))
        # A start in the future means the same on both sides if plain puts lead up to it, as they leave no gaps.
        while request.get("start_revision", 0) > make.revision + 1:
            self._ask("Put", {"key": make.key() or b"a", "value": make.value()})

    def _compare_watches(self):
        """Compare the watches' events. Then none is under way, so cancelling and compacting have a certain result."""
        self._ask("Put", MARKER)
        for stream in self._streams:
            stream.watch_the_marker()
        for stream in self._streams:
            stream.await_marker(1)
        self._ask("Put", MARKER)
        for stream in self._streams:
            stream.await_marker(2)
            stream.compare()
            while self._make.chance(0.5) or len(stream.watches) > _MOST_WATCHES:
                stream.cancel(self._random.choice([*stream.watches, 4, -1]))
        if self._make.chance(0.1):
            self._streams.pop(0).close()
            self._streams.append(WatchPair(self._pair))
        while self._make.chance(0.4):
            request = {"revision": self._make.some_revision(), "physical": self._make.chance(0.2)}
            if "error" not in self._ask("Compact", request):
                self._make.compacted = request["revision"]

    def _write_large_values(self):
        """Delete three large values at once, which a watch must get in fragments, and pass both limits on a request."""
        span = {"key": b"large/", "range_end": b"large0"}
        self._streams[0].create(span | {"fragment": True, "prev_kv": True}, self._make.compacted, also_as_json=True)
        for number, size in enumerate([_MIB * 3 // 2 - 8192, _MIB // 2, _MIB // 2, _MIB * 7 // 4, _MIB * 9 // 4]):
            self._ask("Put", {"key": b"large/%d" % number, "value": self._random.randbytes(size)})
        self._ask("DeleteRange", span)
        self._compare_watches()
        self._ask("Compact", {"revision": self._make.revision})  # Or later reads of the past would all be large.
        self._make.compacted = self._make.revision

    # Locks and elections

    def _two_leases(self):
        """Return two live leases with chosen IDs, since a waiter's key is named after its lease."""
        leases = self._random.sample(CHOSEN_LEASES, 2)
        for lease in leases:
            self._grant({"ID": lease, "TTL": LONG_TTL})
        return leases

    def _enqueue(self, method, request, *, is_contended=False):
        """Call Lock or Campaign. Return a function that waits for the answers, compares them, and returns etcd's."""
        pair, own_key = self._pair, {"key": b"%s/%x" % (request["name"], request["lease"])}
        calls = [self._pool.submit(send) for send in pair.prepare(method, request)]

        def written(endpoint, call):
            if not is_contended:
                call.result(TIMEOUT)
                return endpoint.call("Range", own_key).get("kvs")
            return eventually(lambda: endpoint.call("Range", own_key).get("kvs"))

        theirs, ours = map(written, (pair.etcd, pair.ours), calls)
        if theirs and ours and int(theirs[0]["mod_revision"]) > pair.revision:
            pair.learn_revision(int(theirs[0]["mod_revision"]), int(ours[0]["mod_revision"]))
        self._ask("Range", own_key)
        pair.require(not is_contended or not any(call.done() for call in calls), f"{method} does not wait its turn")

        def finish(*, is_revoked=False):
            answers = [call.result(TIMEOUT) for call in calls]
            if is_revoked:
                is_right = differences.is_right_for_a_waiter_without_a_lease(answers[1])
                pair.require(is_right, "a waiter is not told that its lease has ended", ours=answers[1])
            else:
                pair.compare(method, request, *answers)
            return answers[0]

        return finish

    def _lock(self):
        make, name = self._make, self._random.choice([b"lock", b"lock\xff", b""])
        first, second = self._two_leases()
        self._enqueue("Lock", {"name": name, "lease": -999})()
        held = self._enqueue("Lock", {"name": name, "lease": first})()
        if make.chance(0.5):
            self._enqueue("Lock", {"name": name, "lease": first})()
        finish = self._enqueue("Lock", {"name": name, "lease": second}, is_contended=True)
        if is_revoked := make.chance(0.25):
            self._revoke(second)
        if make.chance(0.5):
            self._revoke(first)
        else:
            self._ask("Unlock", {"key": decoded(held["key"])})
        self._ask("Unlock", {"key": decoded(finish(is_revoked=is_revoked).get("key", ""))})
        self._ask("Unlock", {"key": make.key()})

    def _lock_without_a_lease(self):
        pair, request = self._pair, {"name": b"lock"}
        theirs, ours = (send() for send in pair.prepare("Lock", request))
        pair.learn_lock_key(theirs["key"], ours["key"])
        pair.learn_revision(*(int(answer["header"]["revision"]) for answer in (theirs, ours)))
        pair.compare("Lock", request, theirs, ours)
        lease = int(self._ask("Range", {"key": b"lock/", "range_end": b"lock0"})["kvs"][0]["lease"])
        self._ask("LeaseTimeToLive", {"ID": lease, "keys": True})
        self._ask("LeaseRevoke", {"ID": lease})

    def _elect(self):
        make, name = self._make, {"name": self._random.choice([b"election", b"\xfe"])}
        first, second = self._two_leases()
        self._ask("Leader", name)
        self._ask(self._random.choice(["Proclaim", "Resign"]), {})
        self._enqueue("Campaign", name | {"lease": -999})()
        leader = _leader_key(self._enqueue("Campaign", name | {"lease": first, "value": make.value()})())
        if make.chance(0.5):
            self._enqueue("Campaign", name | {"lease": first, "value": make.value()})()
        with contextlib.ExitStack() as stack:
            observers = [stack.enter_context(start()) for start in self._pair.prepare("Observe", name, how="open")]

            def observe():
                self._pair.compare("Observe", name, *(observer.receive() for observer in observers))

            observe()
            self._ask("Proclaim", {"leader": leader, "value": make.value()})
            observe()
            finish = self._enqueue("Campaign", name | {"lease": second, "value": make.value()}, is_contended=True)
            self._ask("Leader", name)
            wrong = self._random.choice([{"rev": leader["rev"] - 1}, {"key": b""}])
            self._ask(self._random.choice(["Proclaim", "Resign"]), {"leader": leader | wrong})
            self._ask("Proclaim", {"leader": leader | {"lease": -999}})
            if make.chance(0.5):
                self._revoke(first)
            else:
                self._ask("Resign", {"leader": leader})
            successor = _leader_key(finish())
            observe()
        self._ask("Proclaim", {"leader": leader, "value": make.value()})
        self._ask("Resign", {"leader": successor})


def _leader_key(answer):
    return {name: decoded(value) if name in ("name", "key") else int(value) for name, value in answer["leader"].items()}
