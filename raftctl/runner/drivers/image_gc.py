"""Decides when a store of images is collected and which images are due, and reports the store to the cluster.

The stores are this node's own copies (`containers/images.py`) and the cluster's registry (`registry_gc.py`).
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from pathlib import Path

from loguru import logger
from msgspec.structs import replace

from raftctl.runner.errors import cause_of
from raftctl.runner.supervisor import usage
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Error, StorageError
from statemachine.model.containers import images
from statemachine.model.containers.images import Outcome, StoredImage, StoreReport
from statemachine.node.directory import Document, read_document, write_document
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.runtime.concurrency import Signal, off_loop, race

KEEP_UNNEEDED = 24 * 3600.0
"""How long an image is kept after it was last needed, unless a user prunes or its disk is short of space."""
_INTERVAL, _SHORT_INTERVAL = 600.0, 30.0
"""The time between collections, and between checks of free space or tries after a failure."""


class UnneededImages(Document, frozen=True):
    """The Unix time since which each image of a store has not been needed."""

    since: dict[str, float]


class ImageCollector(ABC):
    """The base class of the stores' collectors. `record` is the file in which it keeps its `UnneededImages`."""

    is_registry = False

    def __init__(self, caller: Caller, record: Path) -> None:
        self._caller, self._record = caller, record
        self._changed, self._is_woken = Signal(), True
        self._last_error: str | None = None
        self._prune: str | None = None
        """The ID of a user's request to prune, while that stands."""

    @abstractmethod
    async def collect(self, keep: float) -> Outcome:
        """Delete the images that have not been needed for `keep` seconds."""

    @abstractmethod
    def folder(self) -> Path | None:
        """Return a folder on the store's disk, or None if the store is not on this node now."""

    def listing(self) -> tuple[StoredImage, ...]:
        """Return the images to list in the report, as of the last collection."""
        return ()

    def wake(self) -> None:
        """Collect and report soon, because the store has changed."""
        self._is_woken = True
        self._changed.fire()

    async def run(self) -> None:
        await race(self._follow_requests(), self._collect_when_due())

    async def unneeded(self, names: Collection[str]) -> list[str]:
        """Return those of these images that no stored job names, according to a linearizable read."""
        found, every = [], tuple(names)
        for start in range(0, len(every), images.MAX_NAMES):
            found += await self._caller.read(images.unneeded, every[start : start + images.MAX_NAMES])
        return found

    async def due(self, unneeded: Collection[str], keep: float, used_at: dict[str, float]) -> set[str]:
        """Note that exactly these images are not needed now, and return those that have not been for `keep` seconds.

        `used_at` has the times of uses that may have come and gone between two collections.
        """
        now, before = time.time(), UnneededImages({})
        with contextlib.suppress(StorageError):  # Without the record, images are only kept longer.
            before = read_document(self._record, UnneededImages) or before
        since = {name: min(now, max(before.since.get(name, now), used_at.get(name, 0))) for name in unneeded}
        if since != before.since:
            with contextlib.suppress(OSError):  # A full disk must not prevent the collection.
                self._record.parent.mkdir(mode=0o700, exist_ok=True)
                await off_loop(write_document, self._record, UnneededImages(since))
        return {name for name, at in since.items() if now - at >= keep}

    async def _follow_requests(self) -> None:
        while True:
            with contextlib.suppress(Error):  # A gateway of release 0.1 has no such table.
                async for rows in self._caller.follow(images.activities, images.PRUNE):
                    self._prune = rows[images.PRUNE].holder if rows else None
                    self._changed.fire()
            await asyncio.sleep(_SHORT_INTERVAL)

    async def _collect_when_due(self) -> None:
        now, report, sent, next_at = asyncio.get_running_loop().time, StoreReport(), None, 0.0

        def is_asked() -> bool:
            return self._prune not in (None, report.prune) and self.folder() is not None

        while True:
            await self._changed.until(lambda: self._is_woken or is_asked(), _SHORT_INTERVAL)
            is_woken, self._is_woken = self._is_woken, False
            if (folder := self.folder()) is None:
                continue
            request = self._prune if is_asked() else None
            is_short = any(level.is_low for level in (await off_loop(usage.levels, [str(folder)])).values())
            if request or is_woken or is_short or now() >= next_at:
                outcome = await self._try_collect(0 if request or is_short else KEEP_UNNEEDED)
                next_at = now() + (_SHORT_INTERVAL if outcome.error else _INTERVAL)
                report = StoreReport((), request, outcome) if request else report
                report = replace(report, images=self.listing()[: images.MAX_NAMES])
            if report != sent:
                with contextlib.suppress(Error):  # It is sent again, as when the managers have been upgraded.
                    await retry(partial(self._caller.request, runner_command(images.report, self.is_registry, report)))
                    sent = report

    async def _try_collect(self, keep: float) -> Outcome:
        store = "registry" if self.is_registry else "node"
        try:
            outcome = await self.collect(keep)
        except (Error, OSError) as error:
            outcome = Outcome(error=cause_of(error)[:400])
        if outcome.error and outcome.error != self._last_error:
            logger.info("cannot collect images yet", store=store, cause=outcome.error)
        self._last_error = outcome.error
        if outcome.removed or outcome.freed:
            logger.info("collected unused images", store=store, images=outcome.removed, freed=outcome.freed)
        return outcome
