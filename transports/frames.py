"""Framing for a byte stream. A frame is a 32-bit big-endian length and a body. The top bit marks a zstd body."""

import struct
from collections.abc import Iterator

MAX_FRAME = 8 * 2**20
_COMPRESS_ABOVE = 64 * 2**10
_COMPRESSED = 1 << 31
_HEADER = struct.Struct(">I")


class FrameError(Exception):
    """A frame is over the size limit, or cannot be decompressed."""


def check_size(size: int, limit: int = MAX_FRAME) -> None:
    if size > limit:
        raise FrameError(f"a frame of {size} bytes is over the limit of {limit}")


def pack(body: bytes, *, compress: bool) -> bytes:
    """Return `body` as a frame. With `compress`, a large body is compressed if that makes it smaller."""
    check_size(len(body))
    if compress and len(body) > _COMPRESS_ABOVE:
        import zstandard

        smaller = zstandard.compress(body, 1)
        if len(smaller) < len(body):
            return _HEADER.pack(len(smaller) | _COMPRESSED) + smaller
    return _HEADER.pack(len(body)) + body


def inflate(data: bytes, limit: int) -> bytes:
    """Decompress one zstd frame. Raises `FrameError`, before allocating, unless its declared size is within `limit`."""
    import zstandard

    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise FrameError(f"a frame would inflate past the limit of {limit} bytes")
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FrameError(f"a frame does not decompress: {error}") from None


class Unpacker:
    """Splits a byte stream into frames. An oversized frame is refused by its header, before its body is buffered."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self._limit = limit
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        """Whether part of a frame has arrived and the rest has not."""
        return bool(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Add received bytes, and yield the body of each frame that is now complete."""
        buffer = self._buffer
        if (
            not buffer
            and 0 <= (size := len(data) - _HEADER.size) <= self._limit
            and _HEADER.unpack_from(data)[0] == size
        ):
            yield data[_HEADER.size :]  # Most reads hold exactly one frame, which needs no buffering.
            return
        buffer += data
        while len(buffer) >= _HEADER.size:
            (header,) = _HEADER.unpack_from(buffer)
            size = header & ~_COMPRESSED
            check_size(size, self._limit)
            # A peer that is limited to small frames may not compress them. One read could hold thousands to inflate.
            if header & _COMPRESSED and self._limit <= _COMPRESS_ABOVE:
                raise FrameError(f"a compressed frame is over the limit of {self._limit}")
            end = _HEADER.size + size
            if len(buffer) < end:
                return
            body = bytes(memoryview(buffer)[_HEADER.size : end])
            del buffer[:end]
            yield inflate(body, self._limit) if header & _COMPRESSED else body
