"""The order in which waiting jobs are served: by priority, then user by user, and then job by job.

Among users of one priority, the one with the fewest running batch tasks goes first, and a tie goes to whoever was
served longest ago. The same rule then picks one of that user's jobs. The READY gate records when each job was last
served, so a new leader continues the turns where the last one stopped.
"""

import heapq
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from sortedcontainers import SortedList

from statemachine.kernel import View
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.records import JobRecord

Q = TypeVar("Q", bound=Hashable)


class Place(NamedTuple):
    """A job's sort key among the jobs of its user and priority."""

    running: int
    since: float
    """The Unix time at which the job was last served, or else submitted. So new jobs cannot keep going first."""
    turn: int
    name: str


class _Share(Generic[Q]):
    """One user's unfinished jobs of one priority."""

    def __init__(self, priority: int, user: str) -> None:
        self.priority, self.user = priority, user
        self.jobs = self.running = 0
        self.waiting: dict[Q, SortedList[Place]] = {}


class _Entry(NamedTuple, Generic[Q]):
    share: _Share[Q]
    place: Place
    counted: int
    """The number of the job's running tasks that count against its user. A service's do not, as they never end."""
    queue: Q | None


class Turns(Generic[Q]):
    """The unfinished jobs in the leader's memory. Each waiting one is in a queue, which stands for its demands."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry[Q]] = {}
        self._shares: dict[tuple[int, str], _Share[Q]] = {}
        self._user_turns: dict[str, int] = {}
        self._last, self._latest = 0, 0.0
        self.sizes: dict[Q, int] = {}
        """The number of waiting jobs in each queue that has any."""

    def is_waiting(self, name: str) -> bool:
        return (entry := self._entries.get(name)) is not None and entry.queue is not None

    def note(self, view: View, job: JobRecord, priority: int, queue: Q | None) -> None:
        """Record a job's current state. `queue` is None unless the job waits for a node."""
        old, stored, user = self.forget(job.name), view.get(jobs.turns, job.name), _user_of(view, job.name)
        turn = max(stored.number if stored else 0, old.place.turn if old else 0)
        self._last, self._user_turns[user] = max(self._last, turn), max(self._user_turns.get(user, 0), turn)
        if not job.is_over:
            share = self._shares.get((priority, user)) or _Share(priority, user)
            since = max(job.submitted_at, stored.at if stored else 0, old.place.since if old else 0)
            place, self._latest = Place(job.running, since, turn, job.name), max(self._latest, since)
            self._add(_Entry(share, place, 0 if job.rollout else job.running, queue))

    def forget(self, name: str) -> _Entry[Q] | None:
        if (entry := self._entries.pop(name, None)) is None:
            return None
        share, queue = entry.share, entry.queue
        share.jobs, share.running = share.jobs - 1, share.running - entry.counted
        if not share.jobs:
            del self._shares[share.priority, share.user]
        if queue is not None:
            share.waiting[queue].remove(entry.place)
            if not share.waiting[queue]:
                del share.waiting[queue]
            self.sizes[queue] -= 1
            if not self.sizes[queue]:
                del self.sizes[queue]
        return entry

    def serve(self, name: str) -> int:
        """Count one more task of a waiting job, which ends its turn and its user's. Return the turn's number."""
        share, place, counted, queue = self._entries[name]
        self._last = self._user_turns[share.user] = self._last + 1
        served = Place(place.running + 1, self._latest, self._last, name)
        assert queue is not None
        share.waiting[queue].remove(place)
        share.waiting[queue].add(served)
        share.running += 1
        self._entries[name] = _Entry(share, served, counted + 1, queue)
        return self._last

    def in_order(self, closed: set[Q]) -> Iterator[tuple[int, Place, Q]]:
        """Yield the next job to serve, again and again, with its priority and its queue.

        A job comes again only if the caller has passed it to `serve`. The queues that the caller adds to `closed` are
        skipped, so their length costs nothing.
        """
        shares = [self._key(share) for share in self._shares.values() if share.waiting]
        heapq.heapify(shares)
        heads: dict[_Share[Q], list[tuple[Place, Q]]] = {}
        while shares:
            share = self._shares[-shares[0][0], shares[0][-1]]
            if share not in heads:
                heads[share] = sorted((places[0], queue) for queue, places in share.waiting.items())
            if not heads[share]:
                heapq.heappop(shares)
                continue
            place, queue = heapq.heappop(heads[share])
            if queue in closed:
                continue
            yield share.priority, place, queue
            for following in share.waiting[queue].irange(place, inclusive=(False, True)):
                heapq.heappush(heads[share], (following, queue))
                break
            heapq.heapreplace(shares, self._key(share))

    def _key(self, share: _Share[Q]) -> tuple[int, int, int, str]:
        return -share.priority, share.running, self._user_turns[share.user], share.user

    def _add(self, entry: _Entry[Q]) -> None:
        share = self._shares[entry.share.priority, entry.share.user] = entry.share
        self._entries[entry.place.name] = entry
        share.jobs, share.running = share.jobs + 1, share.running + entry.counted
        if entry.queue is not None:
            if entry.queue not in share.waiting:
                share.waiting[entry.queue] = SortedList()
            share.waiting[entry.queue].add(entry.place)
            self.sizes[entry.queue] = self.sizes.get(entry.queue, 0) + 1


def _user_of(view: View, name: str) -> str:
    """Return whose turn a job uses. Everyone who uses a manager's own access counts as one user."""
    owner = jobs.owner_of(view, name) or ""
    return "" if owner.startswith("node:") else owner
