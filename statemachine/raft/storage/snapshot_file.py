"""The file format of a snapshot: a magic string with a format version, then blocks, then an empty block.

A block is its length, a CRC-32 of the whole file so far, and one zstd frame. So a flipped bit, a missing or repeated
block and a truncated file are all detected, before the affected page is used.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator

import zstandard

from statemachine.kernel.errors import require_format
from statemachine.protocol.types import SNAPSHOT_MAGIC
from transports import frames

FORMAT = 1
"""The version of a plain snapshot. Version 2 is taken: it is that of an encrypted file with a plain one inside."""
MAX_PAGE = 9 * 2**20
_START = struct.Struct(f">{len(SNAPSHOT_MAGIC)}sH")
_BLOCK = struct.Struct(">II")


class SnapshotEncoder:
    """Turns pages of state into a snapshot file's bytes, a few pages at a time."""

    def __init__(self) -> None:
        self._pending = _START.pack(SNAPSHOT_MAGIC, FORMAT)
        self._checksum = zlib.crc32(self._pending)

    def pack(self, pages: Iterable[bytes]) -> bytes:
        start, self._pending = self._pending, b""
        return start + b"".join(self._block(zstandard.compress(page, 1)) for page in pages)

    def end(self) -> bytes:
        return self._block(b"")

    def _block(self, body: bytes) -> bytes:
        self._checksum = zlib.crc32(body, self._checksum)
        return _BLOCK.pack(len(body), self._checksum) + body


def read_pages(read: Callable[[int, int], bytes], name: str = "the snapshot") -> Iterator[bytes]:
    """Yield the verified pages of a snapshot file, which is read through `read(offset, size)`.

    Raises `ValueError` if the file is damaged, and `StorageError` if it has a newer format.
    """
    offset = 0

    def take(size: int) -> bytes:
        nonlocal offset
        data = read(offset, size)
        if len(data) < size:
            raise ValueError("it is cut short")
        offset += size
        return data

    start = take(_START.size)
    magic, version = _START.unpack(start)
    if magic != SNAPSHOT_MAGIC:
        raise ValueError("it is not a raftctl snapshot")
    if version < FORMAT or (version > FORMAT and _has_block_of_this_format(read)):
        raise ValueError(f"it claims format {version}, which it does not have")
    require_format(name, version, FORMAT)
    checksum = zlib.crc32(start)
    while True:
        size, expected = _BLOCK.unpack(take(_BLOCK.size))
        if size > 2 * MAX_PAGE:
            raise ValueError("a block is too long")
        body = take(size)
        checksum = zlib.crc32(body, checksum)
        if checksum != expected:
            raise ValueError("a block fails its checksum")
        if not body:
            break
        try:
            yield frames.inflate(body, MAX_PAGE)
        except frames.FrameError as error:
            raise ValueError(str(error)) from None
    if read(offset, 1):
        raise ValueError("it goes on past its end")


def _has_block_of_this_format(read: Callable[[int, int], bytes]) -> bool:
    """Whether the first block's checksum fits this release's format, so that another version number is only damage."""
    size, expected = _BLOCK.unpack(read(_START.size, _BLOCK.size).ljust(_BLOCK.size))
    body = read(_START.size + _BLOCK.size, min(size, 2 * MAX_PAGE))
    return bool(expected == zlib.crc32(body, zlib.crc32(_START.pack(SNAPSHOT_MAGIC, FORMAT))))
