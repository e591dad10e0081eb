"""The backup file format: a snapshot file with one extra page in front, which holds a `BackupHeader`.

The whole file may be encrypted: by the manager, with its key, or by the client, with a passphrase.
"""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import msgspec

from statemachine.kernel.errors import Invalid
from statemachine.protocol import encryption
from statemachine.protocol.encryption import Cipher, FileEncryptor, Key
from statemachine.raft.storage import snapshot_file
from statemachine.replica.consensus.fsm import Store
from statemachine.runtime.concurrency import off_loop

FORMAT = 1


class _AnyBackupHeader(msgspec.Struct, tag="backup"):
    """The part of a backup's header that every later format must keep."""

    format: int


class BackupHeader(_AnyBackupHeader):
    """The log index of a backup's state, and the wall time at which it was saved."""

    index: int
    saved_at: float


class BackupStream:
    """Produces a backup of the state as it was when the stream was opened, one page at a time."""

    def __init__(self, store: Store, key: Key | None) -> None:
        if key:
            key.check_source()
        self._encryptor = FileEncryptor(Cipher.create(key)) if key else None
        self._dump = store.dump(with_journal=False)
        self._pages = chain([msgspec.msgpack.encode(BackupHeader(FORMAT, store.index, time.time()))], self._dump)
        self._writer: snapshot_file.SnapshotEncoder | None = snapshot_file.SnapshotEncoder()

    def close(self) -> None:
        self._dump.close()

    async def next_bytes(self) -> bytes:
        """Return the next bytes of the backup file, or no bytes at its end."""
        if (writer := self._writer) is None:
            return b""
        for page in self._pages:
            if data := await off_loop(self._pack, writer, page):  # An encryptor gives nothing until a segment is full.
                return data
        self._writer = None
        return self._encryptor.update(writer.end()) + self._encryptor.finish() if self._encryptor else writer.end()

    def _pack(self, writer: snapshot_file.SnapshotEncoder, page: bytes) -> bytes:
        data = writer.pack([page])
        return self._encryptor.update(data) if self._encryptor else data


def read_pages(read: encryption.Read, keys: Iterable[Key], name: str) -> Iterator[bytes]:
    """Return the pages of a backup. If it is encrypted, and not with one of `keys`, this raises `Invalid`."""
    if encryption.is_encrypted(read):
        cipher = Cipher.unlock(read(0, encryption.HEADER_BYTES), keys, name)
        read = partial(encryption.read_decrypted, cipher, read)
    return snapshot_file.read_pages(read, name)


def read_header(pages: Iterator[bytes]) -> BackupHeader:
    """Take and decode a backup's first page. Raises `Invalid` for a later format, and `ValueError` for another file."""
    page = next(pages, b"")
    try:
        if (found := msgspec.msgpack.decode(page, type=_AnyBackupHeader).format) != FORMAT:
            raise Invalid(f"the backup has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        return msgspec.msgpack.decode(page, type=BackupHeader)
    except msgspec.DecodeError:
        raise ValueError("it is not a backup made by `raftctl snapshot save`") from None
