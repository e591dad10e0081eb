"""Writes the log's changes to the disk, one save at a time, while the engine keeps running.

On a fast disk, a save ends within the engine's step. On a slow one, it ends later, and whatever has changed meanwhile
shares the next save. On a full disk, it is tried again until there is room. In each case, `Log.synced_index` and
`Log.term_is_synced` say what is durable, and the engine promises no more than that.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from statemachine.kernel.errors import DiskFull
from statemachine.raft.log import Log
from statemachine.raft.settings import Settings
from statemachine.raft.storage.interface import Digest, HardState, Storage
from statemachine.runtime.concurrency import Signal
from statemachine.runtime.logs import logger

_DIGESTS_PER_SAVE = 32
"""How many digests that are not urgent are collected before they are saved. Saving them writes one more page."""


class LogWriter:
    """Saves one node's log and the digests of its state, and reports a slow or full disk."""

    def __init__(
        self, log: Log, storage: Storage, settings: Settings, clock: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self._log, self._storage, self._settings, self._clock, self._wake = log, storage, settings, clock, wake
        self.saved = Signal()
        """A signal that fires when a save of the log has ended."""
        self.delayed = Signal()
        """A signal that fires when a save of the log is slow, and so continues in the background."""
        self.recorded_index = 0
        """The last entry whose digest has been saved since this node started."""
        self._digests: list[Digest] = []
        self._digests_due = math.inf
        self._pending: tuple[asyncio.Future[None], Callable[[], None]] | None = None
        """The save that is under way, and what to call if it succeeds."""
        self._began = 0.0
        self._retry_at: float | None = None
        """The time at which to repeat a save that failed because the disk was full."""

    @property
    def due(self) -> float:
        """The time by which `save` must be called again, even if the log does not change."""
        if self._pending:
            return math.inf
        return self._digests_due if self._retry_at is None else self._retry_at

    def problem(self) -> str | None:
        """Describe why the disk does not keep up with the log, or return None if it does."""
        if self._retry_at is not None:
            return f"the disk is full, so the log in {self._storage.location} cannot be written until there is room"
        duration = max(self._log.save_seconds, self._clock() - self._began if self._pending else 0)
        if duration >= self._settings.slow_save:
            return f"the disk is slow: syncing the log in {self._storage.location} takes {duration:.1f}s"
        return None

    def record(self, index: int, digest: str, within: float = math.inf) -> None:
        """Queue the state's digest after entry `index` for saving. A save begins in `within` seconds at the latest."""
        self._digests.append((index, digest))
        if within < math.inf:
            self._digests_due = min(self._digests_due, self._clock() + within)

    def save(self) -> None:
        """Finish the current save if it has ended, and begin another if the disk lacks something."""
        try:
            if self._pending and self._pending[0].done():
                (future, finish), self._pending = self._pending, None
                future.result()
                finish()
            has_changes = self._retry_at is None and not self._log.is_synced
            if not self._pending and (has_changes or self._clock() >= self.due):
                self._begin()
        except DiskFull:
            if self._retry_at is None:
                logger.error("the disk is full, and the log waits for room", path=self._storage.location)
            self._retry_at = self._clock() + self._settings.heartbeat
            self.delayed.fire()

    async def close(self) -> None:
        """Wait for the save that is under way, and store the digests that no save has taken."""
        with contextlib.suppress(DiskFull):
            await self._await_pending()
            self._digests_due = self._clock()
            while self._digests:
                self._begin()
                await self._await_pending()

    async def _await_pending(self) -> None:
        if self._pending:
            (future, finish), self._pending = self._pending, None
            await future
            finish()

    def _begin(self) -> None:
        head, entries = self._log.begin_save(self._settings.window_bytes)
        digests: list[Digest] = []
        if self._digests_due < math.inf or len(self._digests) >= _DIGESTS_PER_SAVE:
            digests += takewhile(lambda digest: digest[0] <= head.last_index, self._digests)
        self._began = self._clock()
        finish = partial(self._finish, head, len(digests))
        if (future := self._storage.begin_save(head, entries, digests)) is None:
            finish()
        else:
            self._pending = future, finish
            future.add_done_callback(lambda _: self._wake())
            self.delayed.fire()

    def _finish(self, head: HardState, digest_count: int) -> None:
        was_slow = self._log.save_seconds >= self._settings.slow_save
        self._log.end_save(head, self._clock() - self._began)
        if digest_count:
            self.recorded_index = self._digests[digest_count - 1][0]
            del self._digests[:digest_count]
        if not self._digests:
            self._digests_due = math.inf
        if self._retry_at is not None:
            logger.info("the disk has room for the log again", path=self._storage.location)
        self._retry_at = None
        if not was_slow and (problem := self.problem()):
            logger.warning("the log is held up", cause=problem)
        self.saved.fire()
        if not self._log.is_synced:
            self._wake()
