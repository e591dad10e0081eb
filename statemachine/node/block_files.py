"""A manager's blocks on disk: one file for each, named by its address, in `files/` of the data directory.

A file is a header with the format's version, and then the content. With an encryption key, the content is one encrypted
message, after the header of its cipher. A file is synced under a temporary name and then renamed, so it is whole if it
exists. Encrypted or not, the content is checked against the address at each read.
"""

import asyncio
import contextlib
import errno
import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from statemachine.kernel.errors import Invalid, require_format
from statemachine.model.files.manifest import MAX_BLOCK
from statemachine.node import free_space
from statemachine.protocol.encryption import HEADER_BYTES, Cipher, Key
from statemachine.replica.block_storage import Block
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop

FORMAT = 1
_MAGIC = b"raftctl block"
_PLAIN, _ENCRYPTED = (_MAGIC + bytes([FORMAT, 255 - FORMAT, is_encrypted]) for is_encrypted in (0, 1))
"""The two headers: the magic, the format's version, its complement, and whether the content is encrypted.

The complement tells a later format, which is kept, from a damaged byte, for which the block is replaced.
"""
_TEMPORARY = "."
_THREADS = 2
"""The most threads that the store uses at once. The log's writer takes its thread from the same pool."""

T = TypeVar("T")


class DiskBlocks:
    """Implements `BlockStorage`. Blocks are written with `key`, and may be read with it or with one of `former`."""

    def __init__(self, folder: Path, key: Key | None, former: Iterable[Key] = ()) -> None:
        self._folder, self._cipher = folder, Cipher.create(key) if key else None
        keys = [*filter(None, [key]), *former]
        self._unlock = functools.lru_cache(64)(lambda header: Cipher.unlock(header, keys, "it"))
        self._threads = asyncio.Semaphore(_THREADS)

    async def read(self, address: str) -> Block | None:
        return await self._run(self._read, address)

    async def write(self, address: str, data: bytes) -> Block:
        return await self._run(self._write, address, data)

    async def sync(self) -> None:
        await self._run(self._sync)

    async def missing(self, addresses: list[str]) -> list[str]:
        return await self._run(lambda: [each for each in addresses if not os.path.exists(self._folder / each)])

    async def sizes(self) -> dict[str, int]:
        return await self._run(self._sizes) if self._folder.exists() else {}

    async def delete(self, addresses: list[str]) -> None:
        await self._run(self._delete, addresses)

    def room(self) -> int:
        return free_space.room_for_stored_files(self._folder.parent)

    def clean_up(self) -> None:
        """Delete the files that a crash has left half written. Call this before any write. It blocks."""
        for path in self._folder.glob(f"{_TEMPORARY}*"):
            path.unlink()

    def convert(self) -> None:
        """Rewrite each block that does not have this store's key, and leave any that cannot be read. It blocks."""
        for address in self._sizes() if self._folder.exists() else ():
            with contextlib.suppress(ValueError):
                if not self._has_own_key(address) and (block := self._read(address)):
                    self._write(address, block.data)
        self._sync()

    async def _run(self, function: Callable[..., T], *args: object) -> T:
        async with self._threads:
            return await off_loop(function, *args)

    def _has_own_key(self, address: str) -> bool:
        with open(self._folder / address, "rb") as file:
            header, cipher_header = file.read(len(_PLAIN)), file.read(HEADER_BYTES)
        if self._cipher is None or header != _ENCRYPTED:
            return self._cipher is None and header == _PLAIN
        return self._cipher_of(cipher_header).key is self._cipher.key

    def _cipher_of(self, header: bytes) -> Cipher:
        try:
            return self._unlock(header)
        except Invalid:
            raise ValueError("it is encrypted with a key that this node does not have") from None

    def _read(self, address: str) -> Block | None:
        try:
            with open(self._folder / address, "rb") as file:
                header = file.read(len(_PLAIN))
                cipher = self._cipher_of(file.read(HEADER_BYTES)) if header == _ENCRYPTED else None
                content = file.read(MAX_BLOCK + 1024)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno == errno.EIO:
                raise ValueError("the disk cannot read it") from None
            raise
        if header not in (_PLAIN, _ENCRYPTED):
            if header.startswith(_MAGIC) and sum(version := header[len(_MAGIC) : -1]) == 255:
                require_format(self._folder / address, version[0], FORMAT)
            raise ValueError("its header is not that of a block")
        return Block.checked(address, cipher.decrypt(address.encode(), content) if cipher else content)

    def _write(self, address: str, data: bytes) -> Block:
        block, cipher = Block.checked(address, data), self._cipher
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(prefix=_TEMPORARY, dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_ENCRYPTED + cipher.header if cipher else _PLAIN)
                file.write(cipher.encrypt(address.encode(), data) if cipher else data)
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, self._folder / address)
        except OSError:
            os.unlink(temporary)
            raise
        return block

    def _sync(self) -> None:
        if self._folder.exists():
            files.sync_directory(self._folder)
            files.sync_directory(self._folder.parent)

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if not entry.name.startswith(_TEMPORARY) and entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def _delete(self, addresses: list[str]) -> None:
        for address in addresses:
            (self._folder / address).unlink(missing_ok=True)
