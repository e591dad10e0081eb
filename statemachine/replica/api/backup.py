"""The backup file format: a snapshot file with one extra page in front, which holds a `BackupHeader`."""

import time
from collections.abc import Iterator
from itertools import chain, islice

import msgspec

from statemachine.kernel.errors import Invalid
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

    def __init__(self, store: Store) -> None:
        self._dump = store.dump()
        self._pages = chain([msgspec.msgpack.encode(BackupHeader(FORMAT, store.index, time.time()))], self._dump)
        self._writer: snapshot_file.SnapshotEncoder | None = snapshot_file.SnapshotEncoder()

    def close(self) -> None:
        self._dump.close()

    async def next_bytes(self) -> bytes:
        """Return the next bytes of the backup file, or no bytes at its end."""
        if (writer := self._writer) is None:
            return b""
        if page := list(islice(self._pages, 1)):
            return await off_loop(writer.pack, page)
        self._writer = None
        return writer.end()


def read_header(pages: Iterator[bytes]) -> BackupHeader:
    """Take and decode a backup's first page. Raises `Invalid` for a later format, and `ValueError` for another file."""
    page = next(pages, b"")
    try:
        if (found := msgspec.msgpack.decode(page, type=_AnyBackupHeader).format) != FORMAT:
            raise Invalid(f"the backup has format {found}, and this release reads {FORMAT}. Upgrade raftctl.")
        return msgspec.msgpack.decode(page, type=BackupHeader)
    except msgspec.DecodeError:
        raise ValueError("it is not a backup made by `raftctl snapshot save`") from None
