"""Serialises a directory tree as a sequence of parts, and rebuilds the tree from them.

Modes, owners, times, links, holes and extended attributes are preserved. The digest covers what a reader of the tree
would see, so it does not depend on where a file system keeps holes.
"""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from statemachine.model.jobs.spec import stays_inside

Kind = Literal["folder", "file", "symlink", "hardlink", "pipe"]
_Offset = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None
_KINDS: dict[int, Kind] = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "symlink", stat.S_IFIFO: "pipe"}
_BLOCK, _READ = 4096, 2**19
_ZEROS = bytes(_BLOCK)
_HOST_ATTRIBUTE = "security.selinux"


class TreeEntry(msgspec.Struct, array_like=True, tag=0):
    """The metadata of one file, folder, link or pipe in a tree."""

    path: bytes
    """The path from the top of the tree. It is empty for the top itself."""
    kind: Kind
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o7777)]
    uid: _Id
    """The owner's user ID, or None for the daemon's own user, whose ID may differ on the receiving node.

    `gid` holds the group's ID in the same way.
    """
    gid: _Id
    modified: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
    size: _Offset = 0
    target: bytes = b""
    attributes: dict[bytes, bytes] = {}


class Extent(msgspec.Struct, array_like=True, tag=1):
    """A range of data in the file that the most recent `TreeEntry` describes."""

    offset: _Offset
    data: bytes


Part = TreeEntry | Extent
decode = msgspec.msgpack.Decoder(list[Part]).decode


class TreeDigest:
    """A hash over the parts of a tree. Blocks of zeros are skipped, so they hash the same as holes."""

    def __init__(self) -> None:
        self._hash = blake2b()

    def add(self, part: Part) -> None:
        if isinstance(part, TreeEntry):
            self._hash.update(msgspec.msgpack.encode((part.path, part.kind, part.mode, part.size, part.target)))
            return
        for at in range(0, len(part.data), _BLOCK):
            if (block := part.data[at : at + _BLOCK]) != _ZEROS[: len(block)]:
                self._hash.update((part.offset + at).to_bytes(8) + block)

    def text(self) -> str:
        return self._hash.hexdigest()


def digest_of(top: Path) -> str:
    digest = TreeDigest()
    for part in read(top):
        digest.add(part)
    return digest.text()


def measure(top: Path) -> int:
    """Return the number of bytes of file data that `read` will yield."""
    total = 0
    for entry in _entries(top):
        if entry.kind == "file" and entry.size:
            with open(_join(top, entry.path), "rb", buffering=0) as file:
                total += sum(end - start for start, end in _ranges(file.fileno(), entry.size))
    return total


def read(top: Path) -> Generator[Part, None, None]:
    """Yield the parts of a tree: an entry for everything in it, with each file's extents after its entry."""
    for entry in _entries(top):
        yield entry
        if entry.kind == "file" and entry.size:
            with open(_join(top, entry.path), "rb", buffering=0) as file:
                for start, end in _ranges(file.fileno(), entry.size):
                    for offset in range(start, end, _READ):
                        yield Extent(offset, os.pread(file.fileno(), min(_READ, end - offset), offset))


def _entries(top: Path) -> Iterator[TreeEntry]:
    """Yield a tree's entries by name, each folder before its contents. Sockets are useless in a copy, and left out."""
    pending, first_names = [b""], dict[tuple[int, int], bytes]()
    while pending:
        found = os.lstat(whole := _join(top, path := pending.pop()))
        if stat.S_ISSOCK(found.st_mode):
            continue
        if (kind := _KINDS.get(stat.S_IFMT(found.st_mode))) is None:
            raise OSError(errno.EPERM, "it is a device", whole)
        uid = None if found.st_uid == os.geteuid() else found.st_uid
        gid = None if found.st_gid == os.getegid() else found.st_gid
        entry = TreeEntry(path, kind, stat.S_IMODE(found.st_mode), uid, gid, found.st_mtime_ns)
        if kind == "folder":
            pending += (os.path.join(path, name) for name in sorted(os.listdir(whole), reverse=True))
        elif found.st_nlink > 1 and (first := first_names.setdefault((found.st_dev, found.st_ino), path)) != path:
            entry.kind, entry.target = "hardlink", first
        elif kind == "symlink":
            entry.target = os.readlink(whole)
        elif kind == "file":
            entry.size = found.st_size
        entry.attributes = _attributes(whole) if entry.kind in ("file", "folder") else {}
        yield entry


def _attributes(path: bytes) -> dict[bytes, bytes]:
    try:
        return {os.fsencode(name): os.getxattr(path, name) for name in os.listxattr(path) if name != _HOST_ATTRIBUTE}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _ranges(file: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each range in which a file has data, rounded to whole blocks."""
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)  # Reserved room counts as data once it has been read ahead.
    end = 0
    while end < size:
        try:
            data = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = min(size, -(-os.lseek(file, data, os.SEEK_HOLE) // _BLOCK) * _BLOCK)
        yield data - data % _BLOCK, end


class TreeWriter:
    """Rebuilds a tree in an empty directory. It writes only in folders that it has made, so no link can lead it out."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._folders: dict[bytes, TreeEntry] = {}
        self._file: tuple[TreeEntry, int] | None = None

    def write(self, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, TreeEntry):
                self._end_file()
                self._make(part)
            elif self._file is None or part.offset + len(part.data) > self._file[0].size:
                raise ValueError("it has data outside any file")
            else:
                view, offset = memoryview(part.data), part.offset
                while view:
                    written = os.pwrite(self._file[1], view, offset)
                    view, offset = view[written:], offset + written

    def finish(self) -> None:
        """Close the last file, and set the folders' metadata. That comes last, as a mode may forbid writing."""
        self._end_file()
        for entry in reversed(self._folders.values()):
            _set_metadata(_join(self._top, entry.path), entry)

    def close(self) -> None:
        if self._file:
            os.close(self._file[1])
            self._file = None

    def _make(self, entry: TreeEntry) -> None:
        if (entry.path, entry.kind) == (b"", "folder") and not self._folders:
            self._folders[b""] = entry
            return
        path = self._inside(entry.path)
        if entry.kind == "folder":
            os.mkdir(path, 0o700)
            self._folders[entry.path] = entry
        elif entry.kind == "file":
            self._file = entry, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.ftruncate(self._file[1], entry.size)
        elif entry.kind == "hardlink":
            os.link(self._inside(entry.target), path, follow_symlinks=False)
        else:
            os.symlink(entry.target, path) if entry.kind == "symlink" else os.mkfifo(path, 0o600)
            _set_metadata(path, entry)

    def _inside(self, path: bytes) -> bytes:
        if not stays_inside(os.fsdecode(path)) or os.path.dirname(path) not in self._folders:
            raise ValueError(f"{os.fsdecode(path[:200])!a} would be outside the disk's directory")
        return _join(self._top, path)

    def _end_file(self) -> None:
        if self._file:
            entry = self._file[0]
            self.close()
            _set_metadata(_join(self._top, entry.path), entry)


def _set_metadata(path: bytes, entry: TreeEntry) -> None:
    """Apply an entry's metadata. The owner is set first, because that clears set-user-ID bits and capabilities."""
    uid, gid = os.geteuid() if entry.uid is None else entry.uid, os.getegid() if entry.gid is None else entry.gid
    os.chown(path, uid, gid, follow_symlinks=False)
    if entry.kind != "symlink":
        for name, value in entry.attributes.items():
            os.setxattr(path, name, value)
        os.chmod(path, entry.mode)
    os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)


def _join(top: Path, path: bytes) -> bytes:
    return os.path.join(bytes(top), path) if path else bytes(top)
