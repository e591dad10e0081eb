"""Keeps this manager's blocks in step with the file sets in the replicated state.

Every manager holds every set. For each set that it has not reported, a manager walks the manifest, checks each block
that it has, and fetches the others from any manager that has them. It then syncs and reports a whole copy. The same
walk follows an upload in progress, catches up a new manager, and repairs damage. If it reaches a block that nobody has,
it waits there and tries again.

Sets that are already reported are walked again in two ways. An audit only looks whether the blocks are there, and runs
at each start and after a block was found damaged. A scrub reads them all, once a day.

Garbage collection deletes the blocks that no set lists. It runs in the same task as the walks, and a walk stores a page
before it looks at the page's blocks. So a block that a walk has counted on is never collected while its set exists.
"""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from statemachine.kernel.errors import Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.kernel.transaction import TableChange
from statemachine.model.files import manifest, sets
from statemachine.model.jobs.spec import FilePart
from statemachine.replica.block_storage import Block
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.router import Router
from statemachine.replica.files.blocks import OwnBlocks, PeerBlocks
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, owning
from statemachine.runtime.logs import logger

SCRUB_INTERVAL = 86400.0
_BLOCKS_AT_ONCE = 4
_DELETED_AT_ONCE = 256
_COLLECTION_INTERVAL = 5.0


class _Wanted(NamedTuple):
    """A block that a walk has yet to look at."""

    address: str
    kind: Literal["manifest", "page", "content"]
    parts: Sequence[FilePart] = ()


@dataclass
class Walk:
    """One pass over the blocks of a set."""

    left: deque[_Wanted]
    is_audit: bool
    losses: int
    """The number of blocks that this manager had lost when the walk began."""
    copied: int = 0
    is_waiting: bool = False
    """Whether the walk has stopped at a block that no manager could give."""
    error: Error | None = None
    """Why the last step failed, if the cause is this manager's disk or a malformed set."""
    due: float = 0.0
    backoff: Backoff = field(default_factory=lambda: Backoff(0.05, 10.0))


class Replicator:
    """Copies, checks and collects this manager's blocks. `changed` fires whenever a walk or a set has changed."""

    def __init__(
        self, me: str, store: Store, router: Router, own: OwnBlocks, others: PeerBlocks, changed: Signal
    ) -> None:
        self._me, self._store, self._router = me, store, router
        self._own, self._others, self._changed = own, others, changed
        self.walks: dict[str, Walk] = {}
        """The walks in progress, by the address of their set's manifest."""
        self._audited_losses = -1
        self._has_garbage, self._has_news = True, False
        self._collect_at = 0.0

    def resume(self, address: str) -> None:
        """Let a set's walk go on at once, because what it waits for may have arrived."""
        if walk := self.walks.get(address):
            walk.is_waiting, walk.due = False, 0.0
            walk.backoff.reset()
        self._has_news = True
        self._changed.fire()

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        scrub_at = now() + SCRUB_INTERVAL
        try:
            with self._store.feed.subscription(self._note_change, sets.sets):
                while True:
                    self._has_news = False
                    if now() >= scrub_at:
                        self._walk_all(is_audit=False)
                        scrub_at = now() + SCRUB_INTERVAL
                    if self._audited_losses != self._own.losses:
                        self._audited_losses = self._own.losses
                        self._walk_all(is_audit=True)
                    await self._step_all()
                    if self._has_garbage and now() >= self._collect_at:
                        await self._collect()
                    due = min(scrub_at, self._collect_at if self._has_garbage else math.inf)
                    due = min([due, *(walk.due for walk in self.walks.values())])
                    await self._changed.until(self._is_needed, max(0.0, due - now()))
        finally:
            await self._others.close()

    def _is_needed(self) -> bool:
        return self._has_news or self._audited_losses != self._own.losses

    def _note_change(self, change: TableChange | None) -> None:
        if change is None:
            self._has_garbage, self._audited_losses = True, -1
            self._changed.fire()
        elif self._store.view.get(sets.sets, change.key) is None:
            self._has_garbage = True
            self.walks.pop(change.key, None)
            self.resume(change.key)
        else:
            if change.key not in self.walks and not self._is_reported(change.key):
                self._begin(change.key, is_audit=False)
            self.resume(change.key)

    def _walk_all(self, *, is_audit: bool) -> None:
        for address, known in self._store.view.items(sets.sets):
            if address not in self.walks:
                self._begin(address, is_audit=is_audit and self._me in known.holders)

    def _begin(self, address: str, *, is_audit: bool) -> None:
        self.walks[address] = Walk(deque([_Wanted(address, "manifest")]), is_audit, self._own.losses)

    def _is_reported(self, address: str) -> bool:
        known = self._store.view.get(sets.sets, address)
        return known is not None and self._me in known.holders

    async def _step_all(self) -> None:
        """Take one step of each walk that is due, so that a large set does not hold up a small one."""
        now = asyncio.get_running_loop().time
        for address, walk in list(self.walks.items()):
            if self._store.view.get(sets.sets, address) is None:
                self.walks.pop(address, None)
            elif walk.due <= now():
                walk.due = math.inf  # A `resume` during the step resets this.
                has_advanced = await self._try_step(address, walk)
                if has_advanced:
                    walk.backoff.reset()
                    walk.due = 0.0
                elif walk.due:
                    walk.due = now() + next(walk.backoff)
                self._changed.fire()
                await asyncio.sleep(0)

    async def _try_step(self, address: str, walk: Walk) -> bool:
        """Take a step, and return whether it got anywhere."""
        with contextlib.suppress(Unavailable, OutcomeUnknown):  # The report is repeated after a pause.
            try:
                has_advanced = await (self._step(walk) if walk.left else self._finish(address, walk))
                walk.is_waiting, walk.error = not has_advanced and bool(walk.due), None
            except (Unavailable, OutcomeUnknown):
                raise
            except Error as error:
                if walk.error is None:
                    logger.warning("cannot copy stored files", files=address[:12], cause=str(error).partition("\n")[0])
                has_advanced, walk.error = False, error
            if not has_advanced and self._is_reported(address):
                await self._router.call(sets.report_copy, address, self._me, False)
            return has_advanced
        return False

    async def _step(self, walk: Walk) -> bool:
        """Obtain the next few blocks. Return whether any of them could be obtained."""
        batch: list[_Wanted] = []
        for wanted in islice(walk.left, _BLOCKS_AT_ONCE):
            if any(wanted.address == other.address for other in batch):  # Two pages list it. Fetch it only once.
                break
            batch.append(wanted)
        async with contextlib.AsyncExitStack() as stack:
            tasks = [await stack.enter_async_context(owning(self._visit(walk, wanted))) for wanted in batch]
            results = await asyncio.gather(*tasks)
        following: list[_Wanted] = []
        for wanted, listed in zip(batch, results, strict=True):
            walk.left.popleft()
            following += [wanted] if listed is None else listed
            walk.copied += 0 if listed is None else sum(part.size for part in wanted.parts)
        walk.left.extendleft(reversed(following))
        return any(listed is not None for listed in results)

    async def _visit(self, walk: Walk, wanted: _Wanted) -> list[_Wanted] | None:
        """Make sure that a block is stored, and return the blocks that it lists. Return None if no manager has it."""
        if (block := await self._own.read(wanted.address) or await self._fetch(wanted.address)) is None:
            return None
        if wanted.kind == "manifest":
            return [_Wanted(page.address, "page") for page in manifest.decode_manifest(block.data).pages]
        if wanted.kind == "content":
            manifest.check_parts(block.data, block.digest, wanted.parts)
            return []
        parts = manifest.decode_page(block.data).parts_by_block()
        addresses = await self._own.missing(list(parts)) if walk.is_audit else parts
        return [_Wanted(address, "content", parts[address]) for address in addresses]

    async def _fetch(self, address: str) -> Block | None:
        if (data := (await self._others.fetch(address))[0]) is not None:
            with contextlib.suppress(ValueError):  # It was damaged on its way, and is fetched again after a pause.
                return await self._own.write(address, data)
        return None

    async def _finish(self, address: str, walk: Walk) -> bool:
        """Report a whole copy. If a block has been lost since the walk began, which may be this set's, audit first."""
        with self._own.storage_errors():
            await self._own.storage.sync()
        if walk.losses == self._own.losses and not self._is_reported(address):
            await self._router.call(sets.report_copy, address, self._me, True)
            await self._router.barrier()
        if walk.losses != self._own.losses:
            self._begin(address, is_audit=True)
            self.walks[address].copied = walk.copied
        elif self.walks.get(address) is walk and self._is_reported(address):
            del self.walks[address]
        else:
            return False
        return True

    async def _collect(self) -> None:
        """Delete the blocks that no set lists."""
        self._has_garbage = False
        try:
            with self._own.storage_errors():
                # A block is written only for a set that exists. So the sets are read after the blocks are listed.
                unlisted = await self._own.storage.sizes()
                self._own.used = sum(unlisted.values())
                if unlisted:
                    await self._router.barrier()
                    await self._drop_listed(unlisted)
                addresses = list(unlisted)
                for start in range(0, len(addresses), _DELETED_AT_ONCE):
                    await self._own.storage.delete(addresses[start : start + _DELETED_AT_ONCE])
                self._own.used -= sum(unlisted.values())
        except Error:
            self._has_garbage = True
        self._collect_at = asyncio.get_running_loop().time() + _COLLECTION_INTERVAL

    async def _drop_listed(self, blocks: dict[str, int]) -> None:
        """Remove from `blocks` those that some set lists. Raises `Unavailable` if a listing turns out to be lost."""
        losses = self._own.losses
        for address, known in list(self._store.view.items(sets.sets)):
            blocks.pop(address, None)
            try:
                root = await self._read_listing(address, address)
                for page in manifest.decode_manifest(root.data).pages if root else ():
                    blocks.pop(page.address, None)
                    if listing := await self._read_listing(address, page.address):
                        for listed in manifest.decode_page(listing.data).parts_by_block():
                            blocks.pop(listed, None)
            except Invalid as error:  # No job can refer to a malformed set, but a later release's may list any block.
                if error.code == "format_too_new" and known.is_accepted:
                    raise
        if losses != self._own.losses:
            raise Unavailable("a lost listing must be fetched again first")

    async def _read_listing(self, root: str, address: str) -> Block | None:
        if (block := await self._own.read(address)) is None and self._is_reported(root):
            self._own.note_loss()
        return block
