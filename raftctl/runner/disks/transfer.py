"""A move's copy. The new node asks the old for one page at a time, through their gateways."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
import zstandard

from raftctl.runner.disks import trees
from raftctl.runner.disks.mounts import MountManager
from raftctl.runner.disks.volumes import IMAGE, Volumes, reserve
from raftctl.runner.errors import cause_of
from raftctl.runner.linux import libc
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.disks.records import Source, Volume
from statemachine.protocol.requests.cluster import ReadVolume, VolumePage
from statemachine.runtime.concurrency import off_loop
from transports import frames

FORMAT = 1
"""The first byte of each page. It covers the parts in `trees`, their digest, and what a volume's folder holds."""
_PAGE_BYTES = 2**20
"""Pages share links with Raft and with renewals, so none may take long."""
_PAGE_TIMEOUT = 120.0
_IDLE = 2 * _PAGE_TIMEOUT
_VACANCY_TIMEOUT = _PAGE_TIMEOUT / 2


class _Reading:
    def __init__(self, top: Path) -> None:
        self._parts, self._digest = trees.read(top), trees.TreeDigest()
        self._copied, self._total = 0, trees.measure(top)
        self._number, self._last = -1, VolumePage(b"", 0, 0, None)

    def page(self, number: int) -> VolumePage:
        """The last one can be had again, in case its answer was lost."""
        if number == self._number + 1:
            self._number, self._last = number, self._next_page()
        if number != self._number:
            raise NotFound("the copy must begin again")
        return self._last

    def _next_page(self) -> VolumePage:
        parts, size, digest = [], 0, None
        for part in self._parts:
            self._digest.add(part)
            self._copied += len(part.data) if isinstance(part, trees.Extent) else 0
            parts.append(msgspec.Raw(msgspec.msgpack.encode(part)))
            if (size := size + len(parts[-1])) >= _PAGE_BYTES:
                break
        else:
            digest = self._digest.text()
        data = bytes([FORMAT]) + zstandard.compress(msgspec.msgpack.encode(parts), 1)
        return VolumePage(data, self._copied, max(self._copied, self._total), digest)


class VolumeSender:
    def __init__(self, volumes: Volumes, mount_manager: MountManager) -> None:
        self._volumes, self._mount_manager = volumes, mount_manager
        self._readings: dict[str, tuple[_Reading, asyncio.TimerHandle]] = {}
        self._turn = asyncio.Lock()

    async def read(self, request: ReadVolume) -> VolumePage:
        """A task may have the volume: if the request has outlived its move, or a restore has forgotten the task."""
        try:
            if request.page == 0:
                await self._mount_manager.unmount(request.volume, _VACANCY_TIMEOUT)
            async with self._turn:
                return await self._page(request)
        except OSError as error:
            self._take(request.incoming)
            raise Conflict(f"its node cannot read it: {cause_of(error)}") from None

    async def _page(self, request: ReadVolume) -> VolumePage:
        reading = self._take(request.incoming)
        if request.page == 0:
            reading = await off_loop(lambda: _Reading(self._volumes.require(request.volume)))
        if reading is None:
            raise NotFound("the copy must begin again")
        expiry = asyncio.get_running_loop().call_later(_IDLE, self._take, request.incoming)
        self._readings[request.incoming] = reading, expiry
        return await off_loop(reading.page, request.page)

    def _take(self, incoming: str) -> _Reading | None:
        if incoming not in self._readings:
            return None
        reading, expiry = self._readings.pop(incoming)
        expiry.cancel()
        return reading


async def receive(
    caller: Caller, volumes: Volumes, volume: Volume, source: Source, tell: Callable[[int, int], Awaitable[None]]
) -> None:
    """Fill a volume. Once it is there it has been verified, and may have become the disk's only copy."""
    patient = caller.options(timeout=_PAGE_TIMEOUT)

    async def ask(page: int) -> VolumePage:
        answer = await retry(partial(patient.request, ReadVolume(source.node, source.volume, volume.id, page)))
        if (found := int.from_bytes(answer.data[:1])) != FORMAT:
            raise Conflict(f"it is sent in format {found}, and this node reads {FORMAT}. Upgrade raftctl on this node")
        return answer

    while not await off_loop(volumes.is_committed, volume.id):
        with contextlib.suppress(NotFound):  # The other daemon was restarted.
            number, page = 0, await ask(0)
            draft = await off_loop(volumes.begin, volume.id, volume.spec.size or page.total)
            with _writing(draft) as writer:
                while True:
                    await off_loop(_write, writer, page.data)
                    await tell(page.copied, page.total)
                    if page.digest is not None:
                        break
                    page = await ask(number := number + 1)
                await off_loop(writer.finish)
            await off_loop(_verify, draft, volume, page.digest)
            await off_loop(volumes.commit, volume.id)


@contextlib.contextmanager
def _writing(draft: Path) -> Iterator[trees.TreeWriter]:
    try:
        with contextlib.closing(trees.TreeWriter(draft)) as writer:
            yield writer
    except (ValueError, msgspec.DecodeError, frames.FrameError) as error:
        raise Conflict(f"what was sent is refused: {error}") from None


def _write(writer: trees.TreeWriter, data: bytes) -> None:
    writer.write(trees.decode(frames.inflate(data[1:], frames.MAX_FRAME)))


def _verify(draft: Path, volume: Volume, digest: str) -> None:
    """Read the copy back, and make it durable."""
    if trees.digest_of(draft) != digest:
        raise Conflict("the copy, read back, differs from what was sent")
    descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY)
    try:
        libc.call("syncfs", descriptor)
    finally:
        os.close(descriptor)
    if volume.spec.kind == "block":
        reserve(draft / IMAGE, volume.spec.size)
