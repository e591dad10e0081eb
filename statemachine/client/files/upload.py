"""Uploads a job's large files to the file store, and waits until a majority of the managers holds them.

The client announces the set, and sends its gateway the blocks that it lacks. The other managers copy them from the
gateway meanwhile. Nothing is remembered on the client: an upload resumes because the gateway already has some blocks.
A gateway that cannot store the set passes the upload on to another manager, which the client chooses.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from statemachine.client.files import packing
from statemachine.client.files.packing import PackedFiles
from statemachine.client.files.throttle import IN_FLIGHT, Throttle
from statemachine.client.jobspec import shipping
from statemachine.client.jobspec.compile import Packed
from statemachine.client.jobspec.shipping import LocalFile
from statemachine.client.rpc.client import Caller
from statemachine.kernel import SECOND
from statemachine.kernel.errors import Denied, Error, Invalid, OutcomeUnknown, TooLarge, Unavailable
from statemachine.kernel.public import public
from statemachine.model.files import sets, views
from statemachine.model.jobs.spec import MAX_FILE_BYTES, MAX_FILES, JobSpec, StoredFiles
from statemachine.protocol.requests import files as requests
from statemachine.runtime.concurrency import off_loop, owning, running

_RENEWAL_INTERVAL = sets.GRACE / SECOND / 4
_HASHING_SLICE = 0.1
_STORE_PROBLEMS = "file_store_full", "file_store_failed"

T = TypeVar("T")


@public
class UploadProgress(msgspec.Struct, frozen=True):
    """How far one stage of sending a job's large files has got, in bytes.

    The files are first read and hashed. Then what the cluster lacks is uploaded, and then copied between the managers.
    """

    job: str
    stage: Literal["reading", "uploading", "replicating"]
    done: int
    total: int


OnProgress = Callable[[UploadProgress], object]


class PreparedJob(NamedTuple):
    """A job's final spec, the chunks that it needs in the replicated state, and the set that it needs in the store."""

    spec: JobSpec
    chunks: dict[str, bytes]
    stored: PackedFiles | None = None


async def choose_form(caller: Caller, packed: Packed, on_progress: OnProgress | None) -> PreparedJob:
    """Read a job's large files, if it has any, and complete its spec with them.

    They go to the file store, with two exceptions for sets within the limits of release 0.1. A cluster that has nodes
    of that release cannot use the store. And a job that has these very files in the state must not count as changed.
    """
    spec, chunks, found = packed
    if not found:
        return PreparedJob(spec, chunks)
    if shipping.is_within(found, MAX_FILES, MAX_FILE_BYTES):
        try:
            form = await caller.read(views.current_form, spec.name)
        except (Invalid, Denied):  # The gateway runs release 0.1, or the submission is about to be refused anyway.
            form = views.Form(needs_state=True)
        if form.needs_state or form.count == len(found):
            files, more = await off_loop(shipping.as_chunks, found)
            if form.needs_state or form.digest == views.digest_of(files):
                return PreparedJob(replace(spec, files=files), chunks | more)
    stored = await _hash_files(spec.name, found, on_progress)
    return PreparedJob(replace(spec, stored_files=stored.files), chunks, stored)


async def _hash_files(job: str, found: Sequence[LocalFile], on_progress: OnProgress | None) -> PackedFiles:
    """Read and hash a job's files on a thread, a little at a time, so that this can be cancelled."""
    total = sum(local.size for local in found)
    with contextlib.closing(packing.pack(found)) as steps:
        while isinstance(result := await off_loop(_run_slice, steps), int):
            if on_progress:
                on_progress(UploadProgress(job, "reading", result, total))
    return result


def _run_slice(steps: Generator[int, None, PackedFiles]) -> int | PackedFiles:
    end = time.monotonic() + _HASHING_SLICE
    try:
        while True:
            done = next(steps)
            if time.monotonic() > end:
                return done
    except StopIteration as stopped:
        packed: PackedFiles = stopped.value
        return packed


@contextlib.asynccontextmanager
async def uploaded(
    caller: Caller, job: str, packed: PackedFiles, on_progress: OnProgress | None = None
) -> AsyncIterator[None]:
    """Upload a set until the cluster accepts it, and keep it from being collected during the block."""
    caller, files = caller.without_request_id(), packed.files
    try:
        await caller.call(sets.announce, files.manifest, files.size)
    except OutcomeUnknown:
        raise Unavailable("the job's files could not be uploaded, so it was not submitted") from None
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(running(_renew(caller, files)))
        try:
            await _Upload(caller, job, packed, on_progress).run()
        except TooLarge:  # The store is full, so the room is worth more than the chance to resume.
            await stack.aclose()
            with contextlib.suppress(Error):
                await caller.call(sets.abandon, files.manifest)
            raise
        yield


async def _renew(caller: Caller, files: StoredFiles) -> None:
    while True:
        await asyncio.sleep(_RENEWAL_INTERVAL)
        with contextlib.suppress(Unavailable, OutcomeUnknown):  # The cluster clock stops during an outage.
            await caller.call(sets.announce, files.manifest, files.size)


class _Upload:
    def __init__(self, caller: Caller, job: str, packed: PackedFiles, on_progress: OnProgress | None) -> None:
        self._caller, self._job, self._packed, self._on_progress = caller, job, packed, on_progress
        self._done = self._total = 0
        self._manager: str | None = None
        """The voter ID of the manager that receives the upload, if that is not the gateway."""

    async def run(self) -> None:
        """Upload to the gateway or, if its store is full or has failed, to each other manager until one succeeds."""
        try:
            await self._send_until_accepted()
        except Error as refusal:
            if refusal.code not in _STORE_PROBLEMS:
                raise
            for manager in await self._caller.request(requests.ListOtherStores()):
                self._manager = manager
                try:
                    return await self._send_until_accepted()
                except Error as error:
                    if error.code not in _STORE_PROBLEMS and not isinstance(error, Unavailable):
                        raise
            raise

    async def _send_until_accepted(self) -> None:
        """Send what the gateway lacks until the set is accepted. That takes another round if the gateway changes."""
        files = self._packed.files
        while not (state := await self._ask(requests.AwaitReplication(files.manifest))).is_accepted:
            if not state.needs_upload:
                self._report("replicating", min(state.copied, files.size), files.size)
                continue
            # The listings go first, since a manager keeps only the blocks that some listing names.
            await self._send_missing(list(self._packed.listings))
            await self._send_missing(list(self._packed.contents), is_reported=True)

    async def _send_missing(self, addresses: list[str], *, is_reported: bool = False) -> None:
        missing = []
        for start in range(0, len(addresses), requests.MAX_ADDRESSES):
            some = addresses[start : start + requests.MAX_ADDRESSES]
            missing += await self._ask(requests.FindMissingBlocks(some))
        if not missing:
            return
        self._done, self._total = 0, sum(map(self._packed.size_of, missing))
        await self._ask(requests.CheckRoom(self._total))
        left = iter(missing)
        async with contextlib.AsyncExitStack() as stack:
            senders = [
                await stack.enter_async_context(owning(self._send_each(left, is_reported))) for _ in range(IN_FLIGHT)
            ]
            await asyncio.gather(*senders)

    async def _send_each(self, addresses: Iterator[str], is_reported: bool) -> None:
        caller, manifest = self._caller, self._packed.files.manifest
        for address in addresses:
            block, transfer, offset = await self._read(address), caller.nonce(), 0
            while offset < len(block):
                async with caller.shared(Throttle).turn(len(block) - offset) as allowed:
                    piece = block[offset : offset + allowed]
                    request = requests.WriteBlock(manifest, address, len(block), transfer, offset, piece)
                    received = await self._ask(request)
                self._done, offset = self._done + received - offset, received
                if is_reported:
                    self._report("uploading", self._done, self._total)

    async def _ask(self, request: requests.UploadRequest[T]) -> T:
        return await self._caller.request(replace(request, manager=self._manager))

    async def _read(self, address: str) -> bytes:
        return self._packed.listings.get(address) or await off_loop(self._packed.read, address)

    def _report(self, stage: Literal["uploading", "replicating"], done: int, total: int) -> None:
        if self._on_progress:
            self._on_progress(UploadProgress(self._job, stage, done, total))
