"""Reads a job's stored files from a gateway, for a task that is placed on this node."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from statemachine.client.files.throttle import Throttle
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.files import manifest
from statemachine.model.jobs.spec import FilePart, ShippedFile, StoredFiles
from statemachine.protocol.requests.files import ReadBlock
from statemachine.runtime.concurrency import off_loop

_CACHED_LISTINGS = 32
_PAGES_ON_LOOP = 4
_HOLDER_TRIES, _HOLDER_PAUSE = 60, 1.0

T = TypeVar("T")


class _Listings:
    """The manifests and pages that this node has read most recently, by address. Tasks of one job share them."""

    def __init__(self, _caller: Caller) -> None:
        self.decoded: OrderedDict[str, Any] = OrderedDict()
        self.fetching = asyncio.Lock()


class StoredFileReader:
    """Lists and reads the stored files of one iteration of a job. It waits through any outage of the cluster."""

    def __init__(self, caller: Caller, job: str, iteration: int, files: StoredFiles) -> None:
        self._caller, self._job, self._iteration, self._files = caller, job, iteration, files
        self._page_of: dict[str, str] = {}
        """For each block that `files_of` has come across, the address of a page that lists it."""

    async def files_of(self, slot: int) -> list[ShippedFile]:
        """Return the files that a slot's task gets: those of every task, and then its own."""
        listed = (await self._listing(self._files.manifest, manifest.decode_manifest)).pages
        needed = [page.address for page in listed if page.is_needed_by(slot)]
        pages = {address: await self._listing(address, manifest.decode_page) for address in needed}

        def index() -> list[ShippedFile]:
            for address, page in pages.items():
                self._page_of |= dict.fromkeys(page.parts_by_block(), address)
            return list(manifest.files_of(pages.values(), slot))

        return index() if len(pages) <= _PAGES_ON_LOOP else await off_loop(index)

    async def read(self, part: FilePart) -> AsyncGenerator[bytes, None]:
        """Yield the content of a part of a file that `files_of` has returned. The caller must check its hash."""
        yield await _await_holder(partial(self._read, self._page_of[part.block], part.block, part.offset, part.size))

    async def _listing(self, address: str, decode: Callable[[bytes], T]) -> T:
        listings = self._caller.shared(_Listings)

        async def fetch() -> None:
            async with listings.fetching:
                if address in listings.decoded:
                    return
                block = await self._read(None, address, 0, manifest.MAX_BLOCK)
                if manifest.address_of(block) != address:
                    raise Conflict("the list of the job's stored files arrived damaged", code="file_damaged")
                listings.decoded[address] = decode(block)
                if len(listings.decoded) > _CACHED_LISTINGS:
                    listings.decoded.popitem(last=False)

        if address not in listings.decoded:
            await _await_holder(fetch)
        listings.decoded.move_to_end(address)
        found: T = listings.decoded[address]
        return found

    async def _read(self, page: str | None, address: str, offset: int, size: int) -> bytes:
        def ask(offset: int, size: int) -> Awaitable[bytes]:
            return self._caller.request_without_timeout(
                ReadBlock(self._job, self._iteration, page, address, offset, size)
            )

        return await self._caller.shared(Throttle).read(ask, offset, size)


async def _await_holder(read: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read for a while if the only managers that hold the files do not answer."""
    for _ in range(_HOLDER_TRIES):
        try:
            return await read()
        except NotFound as error:
            if error.code != "files_unreachable":
                raise
        await asyncio.sleep(_HOLDER_PAUSE)
    return await read()
