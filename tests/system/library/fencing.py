"""Eight processes increment a fenced counter under a lock, while leaders and holders are killed and frozen."""

import collections
import contextlib
import queue
import signal
import threading

from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import Program, add_user

WORKERS = 8


class Counter:
    """A resource that refuses any token below the highest that it has seen, on reads and on writes."""

    def __init__(self):
        self.value = self.highest = 0
        self.counts = collections.Counter()
        self.readers = []
        """The worker and token of each read."""
        self._guard = threading.Lock()

    def answer(self, worker, verb, token, value=None):
        with self._guard:
            if verb == "read":
                self.readers.append((worker, token))
            if verb in ("read", "write") and token < self.highest:
                self.counts["refused"] += 1
                return "refused"
            self.highest = max(self.highest, token)
            self.counts[verb] += 1
            if verb == "write":
                self.value = value
            return self.value


class Trial:
    def __init__(self, cluster, credentials):
        self._cluster, self._credentials = cluster, credentials
        self._traps, self._servers = queue.SimpleQueue(), {}
        self.counter = Counter()

    def add_worker(self):
        worker = Program(self._cluster, "counter", self._credentials)
        self._servers[worker] = threading.Thread(target=self._serve, args=[worker], daemon=True)
        self._servers[worker].start()

    def end(self):
        for worker, server in self._servers.items():
            worker.kill()
            server.join()

    def await_progress(self):
        before = self.counter.counts["write"]
        eventually(lambda: self.counter.counts["write"] >= before + WORKERS)

    def kill_holder(self):
        self._strike_holder(signal.SIGKILL)
        self.add_worker()

    def freeze_holder(self):
        holder = self._strike_holder(signal.SIGSTOP)
        self.await_progress()
        refused = self.counter.counts["refused"]
        holder.send_signal(signal.SIGCONT)
        eventually(lambda: self.counter.counts["refused"] > refused)

    def kill_leader(self):
        self._leader_of_all().kill()

    def freeze_leader(self):
        leader = self._leader_of_all()
        leader.pause()
        self._cluster.leader(among=[node for node in self._cluster.nodes if node is not leader])
        self.await_progress()
        leader.resume()
        eventually(leader.is_healthy)

    def _leader_of_all(self):
        self._cluster.start()
        return self._cluster.leader()

    def _strike_holder(self, number):
        """Signal the next holder between its read and its write, and return it."""
        struck = queue.SimpleQueue()
        self._traps.put((number, struck))
        return struck.get(timeout=TIMEOUT)

    def _serve(self, worker):
        with contextlib.suppress(BrokenPipeError), worker:
            for line in worker.stdout:
                if not line.endswith("\n"):
                    break
                verb, *numbers = line.split()
                answer = self.counter.answer(worker.pid, verb, *map(int, numbers))
                if verb == "read" and answer != "refused":
                    self._spring_trap(worker)
                worker.tell(answer)

    def _spring_trap(self, worker):
        with contextlib.suppress(queue.Empty):
            number, struck = self._traps.get_nowait()
            worker.send_signal(number)
            struck.put(worker)


FAULTS = [Trial.kill_holder, Trial.freeze_holder, Trial.freeze_leader, Trial.kill_leader]


def count_through(cluster, faults):
    """Check the counter after these faults, and return the figures."""
    with cluster.form(3).leader().connect() as owner:
        trial = Trial(cluster, add_user(owner, "writer", cluster.root)[1])
    counter = trial.counter
    try:
        for _ in range(WORKERS):
            trial.add_worker()
        eventually(lambda: len(dict(counter.readers)) == WORKERS)
        for fault in faults:
            fault(trial)
            trial.await_progress()
    finally:
        trial.end()

    assert counter.value == counter.counts["write"], "an update was lost"
    assert not counter.counts["surprised"], "a holder was overtaken while it still believed in its lock"
    assert len({token for _, token in counter.readers}) == len(counter.readers), "a token was given twice"
    for worker in dict(counter.readers):
        tokens = [token for reader, token in counter.readers if reader == worker]
        assert tokens == sorted(tokens)
    figures = {"grants": len(counter.readers), "increments": counter.value, "refused": counter.counts["refused"]}
    return figures | collections.Counter(fault.__name__ for fault in faults)
