"""Makes up requests for the differential test, valid and invalid, with etcd's revisions and lease IDs in them."""

from collections import deque
from enum import IntEnum

from tests.system.etcd.protocols import decoded

SortOrder = IntEnum("SortOrder", "NONE ASCEND DESCEND", start=0)
SortTarget = IntEnum("SortTarget", "KEY VERSION CREATE MOD VALUE", start=0)
Relation = IntEnum("Relation", "EQUAL GREATER LESS NOT_EQUAL", start=0)
Target = IntEnum("Target", "VERSION CREATE MOD VALUE LEASE", start=0)
Filter = IntEnum("Filter", "NOPUT NODELETE", start=0)

FIRST_REVISION = 2
"""The revision of etcd's first write."""
TO_THE_END = b"\0"
CHOSEN_LEASES = [-(2**63), -77, -1, 2**63 - 3, 2**63 - 2, 2**63 - 1]
"""These lie on either side of the IDs that a server picks, so they compare with those in the same way on both sides."""
LONG_TTL = 86400

_TEXT_KEYS = [text.encode() for text in ("\0", "a", "a\0", "a/1", "a/2", "a0", "b", "c d", "é", "\uffff", "😀")]
_BINARY_KEYS = [b"a\xff", b"a/\x80", b"\xc3", b"\xed\xb2\x80", b"\xf0\x9f", b"\xff", b"\xff\xff"]
_KEYS = _TEXT_KEYS + _BINARY_KEYS
_VALUES = [b"", b"", b"\0", b"1", b"2", b"10", b"\xfb\xff\xfe", "ü".encode()]
_OPERANDS = dict(zip(Target, ("version", "create_revision", "mod_revision", "value", "lease"), strict=True))


class Requests:
    """Whoever sends the requests keeps `revision`, `compacted`, `leases` and `seen` up to date from etcd's answers."""

    def __init__(self, random):
        self._random = random
        self.revision = self.compacted = FIRST_REVISION
        self.leases = []
        self.seen = deque(maxlen=8)
        """Some keys as they were read lately, so that comparisons for equality often hold."""

    def chance(self, probability):
        return self._random.random() < probability

    def key(self):
        return b"" if self.chance(0.005) else self._random.choice(_KEYS)

    def value(self):
        return self._random.choice(_VALUES) if self.chance(0.7) else self._random.randbytes(self._random.randrange(40))

    def span(self, chance_of_range):
        if not self.chance(chance_of_range):
            return {"key": self.key()}
        low, high = sorted([self.key(), self.key()], reverse=self.chance(0.05))
        key, end = self._random.choice([(low, high), (low, high), (low, TO_THE_END), (b"\0", TO_THE_END), (b"a", b"b")])
        return {"key": key, "range_end": end}

    def some_revision(self):
        """Return a revision that is recent, kept, near the last compaction, in the future, or not positive."""
        now, between = self.revision, self._random.randint
        kinds = (now - 5, now), (self.compacted, now), (self.compacted - 2, self.compacted + 1), (now + 1, now + 3)
        low, high = self._random.choices(kinds, (5, 5, 2, 1))[0]
        return self._random.choice([0, -1, -9]) if self.chance(0.04) else max(FIRST_REVISION, between(low, high))

    def lease(self):
        return self._random.choice(self.leases if self.leases and self.chance(0.9) else [0, *CHOSEN_LEASES])

    def range(self):
        pick = self._random.choice
        return self.span(0.75) | self._some(
            limit=(0.35, lambda: pick([1, 1, 2, 3, 5, 0, -1, 2**63 - 1])),
            revision=(0.25, self.some_revision),
            sort_order=(0.4, lambda: pick(list(SortOrder))),
            sort_target=(0.4, lambda: pick(list(SortTarget))),
            **self._flags(0.15, "serializable", "keys_only", "count_only"),
            **{
                f"{end}_{of}_revision": (0.08, self.some_revision) for end in ("min", "max") for of in ("mod", "create")
            },
        )

    def put(self):
        put = {"key": self.key()} | self._some(**self._flags(0.3, "prev_kv"))
        put |= self._some(**self._flags(0.07, "ignore_value", "ignore_lease"))
        return put | self._some(
            value=(0.1 if put.get("ignore_value") else 0.95, self.value),
            lease=(0.1 if put.get("ignore_lease") else 0.3, self.lease),
        )

    def delete(self):
        return self.span(0.25) | self._some(**self._flags(0.5, "prev_kv"))

    def txn(self, depth=0):
        def several(make, sizes):
            return [make() for _ in range(self._random.choice(sizes))]

        branches = {
            name: several(lambda: self._operation(depth), (0, 1, 1, 2, 3, 4)) for name in ("success", "failure")
        }
        return {"compare": several(self._compare, (0, 1, 1, 1, 2, 3)), **branches}

    def grant(self):
        pick = self._random.choice
        ttl = pick([LONG_TTL, LONG_TTL + 1, 10**8, 9 * 10**9, 9 * 10**9 + 1, 2**63 - 1])
        return {"TTL": ttl} | self._some(ID=(0.6, lambda: pick([0, *CHOSEN_LEASES])))

    def watch(self):
        pick = self._random.choice
        return self.span(0.7) | self._some(
            start_revision=(0.5, self.some_revision),
            filters=(0.3, lambda: self._random.choices(list(Filter), k=pick([0, 1, 1, 1, 2]))),
            watch_id=(0.3, lambda: pick([0, 1, 2, 3, 5, 8, -7, 2**63 - 1])),
            **self._flags(0.4, "prev_kv", "fragment"),
        )

    def _operation(self, depth):
        makers = {"request_range": self.range, "request_put": self.put, "request_delete_range": self.delete}
        makers["request_txn"] = lambda: self.txn(depth + 1)
        (name,) = self._random.choices(list(makers), (4, 5, 2, 1.5 if depth < 3 else 0))
        return {} if self.chance(0.003) else {name: makers[name]()}

    def _compare(self):
        pick = self._random.choice
        target, relation = pick(list(Target)), pick([Relation.EQUAL, *Relation])
        compare = {"target": target, "result": relation}
        field = _OPERANDS[target if self.chance(0.95) else pick(list(Target))]
        if self.seen and self.chance(0.4):
            entry = pick(self.seen)
            operand = decoded(entry.get(field, "")) if field == "value" else int(entry.get(field, 0))
            return compare | {"key": decoded(entry["key"]), field: operand}
        makers = {"version": lambda: pick([-1, 0, 0, 1, 2, 3]), "value": self.value, "lease": self.lease}
        return compare | self.span(0.25) | self._some(**{field: (0.85, makers.get(field, self.some_revision))})

    def _flags(self, probability, *names):
        return dict.fromkeys(names, (probability, lambda: self.chance(0.9)))

    def _some(self, **fields):
        """Return some of the fields, each of which is given as its probability and a function that makes its value."""
        return {name: make() for name, (probability, make) in fields.items() if self.chance(probability)}
