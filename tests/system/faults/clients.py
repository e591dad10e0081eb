"""Clients that work in the background while a test injects faults, and remember what they were told."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import statemachine as sm
from statemachine.testing.simulator.linearizability import Operation
from tests.system.harness import eventually


class _Clients:
    """Runs a thread with a client for each of `nodes`. Each calls `_step` repeatedly until the block ends."""

    def __init__(self, nodes, timeout):
        self._nodes, self._timeout = list(nodes), timeout
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(len(self._nodes))
        self._writes = [0] * len(self._nodes)

    def __enter__(self):
        self._threads = [self._pool.submit(self._work, number) for number in range(len(self._nodes))]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def await_writes(self, count=5):
        """Wait until each client has had this many more writes acknowledged."""
        goals = [writes + count for writes in self._writes]

        def every_client_has_written():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return all(writes >= goal for writes, goal in zip(self._writes, goals, strict=True))

        eventually(every_client_has_written)

    def _work(self, number):
        with self._nodes[number].connect(timeout=self._timeout) as client:
            while not self._stopping.is_set():
                with contextlib.suppress(sm.Unavailable, sm.OutcomeUnknown):
                    self._step(number, client.kv)


class Writers(_Clients):
    """Clients that write continuously. Each write has its own key, so that a later write cannot hide its loss."""

    _serials = itertools.count()

    def __init__(self, nodes, timeout=10):
        super().__init__(nodes, timeout)
        self.acknowledged = set()
        self.failures = []
        self.slowest = 0.0

    def _step(self, number, kv):
        key, start = f"written/{next(self._serials)}", time.monotonic()
        try:
            self.acknowledged.add(sm.Entry(key, key.encode(), kv.put(key, key)))
            self._writes[number] += 1
        except sm.Error as error:
            self.failures.append(error)
            raise
        finally:
            self.slowest = max(self.slowest, time.monotonic() - start)


class Contenders(_Clients):
    """Clients that put, get, compare-and-swap and delete a few keys. Values are unique, so each names a revision."""

    KEYS = tuple("abcdefgh")

    def __init__(self, nodes, seed):
        super().__init__(nodes, timeout=1)
        self.history = []
        self._randoms = [Random(f"{seed}/{number}") for number in range(len(self._nodes))]
        self._serials = itertools.count()

    def read(self, kv, key):
        start = time.monotonic()
        entry = kv.get(key)
        self.history.append(Operation(key, "read", entry and entry.value, start, time.monotonic()))
        return entry

    def _step(self, number, kv):
        random = self._randoms[number]
        key, value = random.choice(self.KEYS), b"%d" % next(self._serials)
        match random.choice(["get", "get", "put", "put", "swap", "swap", "delete"]):
            case "get":
                self.read(kv, key)
            case "put":
                self._change(number, key, "write", value, lambda: kv.put(key, value))
            case "delete":
                self._change(number, key, "write", None, lambda: kv.delete(key))
            case "swap":
                seen = self.read(kv, key)
                expected, revision = (seen.value, seen.revision) if seen else (None, 0)
                self._change(number, key, "swap", value, lambda: kv.put(key, value, if_revision=revision), expected)

    def _change(self, number, key, kind, value, call, expected=None):
        """Make a write and record it. `sm.Unavailable` guarantees that nothing changed, so it is raised unrecorded."""
        start, succeeded = time.monotonic(), True
        try:
            call()
            end = time.monotonic()
            self._writes[number] += 1
        except sm.Conflict:
            end, succeeded = time.monotonic(), False
        except sm.OutcomeUnknown:
            end = None
        self.history.append(Operation(key, kind, value, start, end, expected, succeeded))
