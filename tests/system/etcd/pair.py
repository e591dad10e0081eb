"""Sends each request to a real etcd and to raftctl, and requires the same answer from both.

Requests are written with etcd's revisions and lease IDs, and are translated for raftctl. Its answers are translated
back. Each of etcd's revisions is one transaction. raftctl's revisions have gaps, so a transaction has one revision that
its keys and events show, and the later ones up to the next transaction stand for the same state.
"""

import copy
import time
from bisect import bisect_right
from collections import Counter, deque

from tests.system.etcd import differences
from tests.system.etcd.protocols import GRPC, JSON, decoded, revision_of
from tests.system.etcd.random_requests import FIRST_REVISION

_ANY_KEY = {"key": b"any"}


class Pair:
    """The two servers, and the mapping between their revisions and lease IDs."""

    def __init__(self, etcd, ours, random):
        self.etcd, self.ours, self._random = etcd, ours, random
        self.sent, self.figures = Counter(), Counter()
        self._transactions = []
        """Our revision for each of etcd's, from `FIRST_REVISION` on."""
        self._highest = {}
        """For each of etcd's revisions, the highest that our headers have shown for the same state."""
        self._our_leases, self._etcd_leases, self._etcd_keys = {}, {}, {}
        self._recent, self._started_at = deque(maxlen=8), time.monotonic()

    @property
    def revision(self):
        return FIRST_REVISION + len(self._transactions) - 1

    def ask(self, method, request):
        """Send a request to both sides, compare the answers, and return etcd's."""
        theirs, ours = (send() for send in self.prepare(method, request))
        if revision_of(theirs) > self.revision and "error" not in ours:
            self.learn_revision(revision_of(theirs), revision_of(ours))
        if method == "LeaseGrant" and not request.get("ID") and "ID" in theirs and "ID" in ours:
            self.learn_lease(int(theirs["ID"]), int(ours["ID"]))
        self.compare(method, request, theirs, ours)
        return theirs

    def prepare(self, method, request, protocol=None, *, how="call"):
        """Return two functions, which send a request to etcd and to raftctl in the same protocol and style."""
        protocol, style = protocol or self._random.choice([GRPC, JSON]), self._random.getrandbits(32)
        translated = self.count(method, request, protocol)
        return (
            lambda: getattr(self.etcd, how)(method, request, protocol, style),
            lambda: getattr(self.ours, how)(method, translated, protocol, style),
        )

    def count(self, method, request, protocol):
        """Note a request that is about to be sent to both sides, and return it as it is sent to raftctl."""
        self.sent[method, protocol] += 1
        self._recent.append((f"request {self.sent.total()}, {method} as {protocol}", request))
        return self._for_us(request, method)

    def compare(self, method, request, theirs, ours):
        self.require(theirs is not None and ours is not None, "one side has not answered", etcd=theirs, ours=ours)
        if "error" in theirs:
            self.figures.update(["refusals", f"refusals with {theirs['error']!r}"])
        answers = copy.deepcopy(theirs), self.as_etcd(ours)
        differences.as_in_etcd_3_5(answers[0])
        for answer in answers:
            differences.normalise(method, request, answer, seconds_run=time.monotonic() - self._started_at)
        self.require_equal(f"the answers to {method}", *answers)

    def require_equal(self, what, theirs, ours):
        if theirs != ours:
            self.require(
                False, f"{what} differ", first_difference=_first_difference(theirs, ours), etcd=theirs, ours=ours
            )

    def require(self, condition, problem, **evidence):
        if not condition:
            evidence |= {"etcd's revision": self.revision} | dict(self._recent)
            lines = (f"{name}: {str(each)[:3000]}" for name, each in evidence.items())
            raise AssertionError("\n".join([problem, *lines]))

    def learn_revision(self, theirs, ours):
        """Record the revisions of a new transaction. Ours must be above every one that a client has been shown."""
        highest = self._highest.get(self.revision, 0)
        self.require(theirs == self.revision + 1 and ours > highest, "a write has no new revision", ours=ours)
        self._transactions.append(ours)
        self._highest[theirs] = ours

    def learn_lease(self, theirs, ours):
        self._our_leases[theirs], self._etcd_leases[ours] = ours, theirs

    def learn_lock_key(self, theirs, ours):
        """Record the keys, in base64, of a lock for which each side has picked a lease. They end with its ID."""
        self._etcd_keys[ours] = theirs
        self.learn_lease(*(int(decoded(key).rpartition(b"/")[2], 16) for key in (theirs, ours)))

    def as_etcd(self, value, name=None):
        """Return a copy of one of our answers, with etcd's revisions and lease IDs."""
        match value, name:
            case dict(), _:
                return {field: self.as_etcd(each, field) for field, each in value.items()}
            case list(), _:
                return [self.as_etcd(each, name) for each in value]
            case str(), "revision":
                revision = self._state_at(int(value))
                self._highest[revision] = max(self._highest.get(revision, 0), int(value))
                return str(revision)
            case str(), "create_revision" | "mod_revision" | "compact_revision" | "rev":
                revision = self._state_at(int(value))
                return str(revision) if self._our_revision(revision) == int(value) else f"{value}, of no transaction"
            case str(), "lease" | "ID":
                return str(self._etcd_leases.get(int(value), value))
            case str(), "key" | "keys":
                return self._etcd_keys.get(value, value)
        return value

    def _for_us(self, value, method, name=""):
        if isinstance(value, dict):
            return {field: self._for_us(each, method, field) for field, each in value.items()}
        if isinstance(value, list):
            return [self._for_us(each, method, name) for each in value]
        if name in ("lease", "ID"):
            return self._our_leases.get(value, value)
        if name == "revision" and method != "Compact" and value in self._highest and self._random.random() < 0.5:
            return self._highest[value]  # Clients also read at a revision that they have from a header.
        return self._our_revision(value) if name.endswith(("revision", "rev")) else value

    def _our_revision(self, revision):
        if revision > self.revision:
            return revision_of(self.ours.call("Range", _ANY_KEY)) + revision - self.revision
        return self._transactions[revision - FIRST_REVISION] if revision >= FIRST_REVISION else revision

    def _state_at(self, ours):
        return FIRST_REVISION + bisect_right(self._transactions, ours) - 1


def _first_difference(theirs, ours, path=""):
    """Return the path to the first place at which two documents differ, and what each has there."""
    if isinstance(theirs, list) and isinstance(ours, list):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if not (isinstance(theirs, dict) and isinstance(ours, dict)):
        return path, theirs, ours
    name = next(name for name in theirs | ours if name not in theirs or name not in ours or theirs[name] != ours[name])
    return _first_difference(theirs.get(name), ours.get(name), f"{path}/{name}")
