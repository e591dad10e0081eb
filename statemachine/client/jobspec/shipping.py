"""Reads the files, folders and links that a job ships.

A link to something that is shipped too stays a link. A link to anything else is replaced by a copy of its target,
because the target would not exist on the node.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from statemachine.kernel.blobs import MAX_CHUNK
from statemachine.kernel.errors import Conflict, Invalid, TooLarge
from statemachine.model.files.manifest import MAX_STORED_BYTES, MAX_STORED_FILES
from statemachine.model.jobs.spec import MAX_FILE_BYTES, ShippedFile

SMALL_SET = 1000, 4 * 2**20
"""The most files and bytes that a job ships in the replicated state. A larger set goes to the file store."""


class _Tree(NamedTuple):
    """A file or folder that is shipped whole: its path with every link resolved, and the name that it arrives as."""

    real: Path
    name: str


class LocalFile(NamedTuple):
    """A file, link or empty folder to ship: where it is on this machine, its entry, and its size when it was found."""

    path: str
    shipped: ShippedFile
    size: int = 0


def find(roots: Iterable[str | os.PathLike[str]]) -> list[LocalFile]:
    """Return everything to ship for these paths, without reading any of it. Regular files come first."""
    return _find([(Path(root), Path(os.path.abspath(root)).name) for root in roots])


def find_as(path: Path, name: str) -> list[LocalFile]:
    """Like `find`, for one file or folder that arrives at the path `name`."""
    return _find([(path, name)])


def is_within(found: Sequence[LocalFile], count: int, size: int) -> bool:
    return len(found) <= count and sum(local.size for local in found) <= size


def check_limits(found: Sequence[LocalFile]) -> None:
    if not is_within(found, MAX_STORED_FILES, MAX_STORED_BYTES):
        raise TooLarge(f"the shipped files are over the limit of {MAX_STORED_FILES:,} files or 1 TiB")


def as_chunks(found: Iterable[LocalFile]) -> tuple[tuple[ShippedFile, ...], dict[str, bytes]]:
    """Read files into memory, for the replicated state. Return their entries, and their chunks by address."""
    files, chunks, room = [], {}, MAX_FILE_BYTES
    for local in found:
        addresses = []
        for data in pieces(local, MAX_CHUNK):
            if (room := room - len(data)) < 0:
                raise changed(local.path)
            addresses.append(sha256(data).hexdigest())
            chunks[addresses[-1]] = data
        files.append(replace(local.shipped, chunks=tuple(addresses)))
    return tuple(files), chunks


def pieces(local: LocalFile, size: int) -> Iterator[bytes]:
    """Yield a file's content in pieces of this size. Raises `Conflict` if the file is written to meanwhile."""
    if not local.shipped.is_regular:
        return
    with reading(local.path), open(local.path, "rb") as file:
        before = os.fstat(file.fileno())
        while True:
            data, now = file.read(size), os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise changed(local.path)
            if not data:
                return
            yield data


def changed(path: str) -> Conflict:
    return Conflict(
        f"{path} changed while it was being shipped, so the job was not submitted.\n"
        "Try again once nothing writes to it.",
        code="file_changed",
    )


@contextlib.contextmanager
def reading(path: str | None = None) -> Iterator[None]:
    """Turn an `OSError` in the block into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot ship {error.filename or path}: {error.strerror}") from None


def _find(roots: list[tuple[Path, str]]) -> list[LocalFile]:
    with reading():
        given = [(root, _Tree(_real(root), name)) for root, name in roots]
        trees = [tree for _, tree in given]
        entries = (entry for root, tree in given for entry in _walk(root, tree.name, [tree], trees))
        found = list(islice(entries, MAX_STORED_FILES + 1))
    check_limits(found)
    return sorted(found, key=lambda local: not local.shipped.is_regular)


def _walk(path: Path, name: str, entered: list[_Tree], given: list[_Tree]) -> Iterator[LocalFile]:
    """Yield what to ship for `path`, which is followed if it is a link.

    `entered` are the trees that the walk is inside, innermost first. `given` are the trees that the job names.
    """
    status = path.stat()
    require_utf8(path, name)
    if stat.S_ISREG(status.st_mode):
        yield LocalFile(str(path), ShippedFile(name, executable=bool(status.st_mode & 0o100)), status.st_size)
        return
    if not path.is_dir():
        raise Invalid(f"cannot ship {path}: it is neither a file nor a folder")
    if not (children := sorted(path.iterdir())):
        yield LocalFile(str(path), ShippedFile(name, is_folder=True))
    for child in children:
        child_name = f"{name}/{child.name}"
        if not child.is_symlink():
            yield from _walk(child, child_name, entered, given)
        elif target := _shipped_target(child, child_name, [*entered, *given]):
            require_utf8(child, f"{child_name}/{target}")
            yield LocalFile(str(child), ShippedFile(child_name, link=target))
        else:
            yield from _walk(child, child_name, [_outside_tree(child, child_name, entered), *entered], given)


def _shipped_target(link: Path, name: str, trees: list[_Tree]) -> str | None:
    """Return the target that a link has on the node, or None if it leads to nothing that is shipped.

    The link keeps its text if every step of it stays in its own tree, `trees[0]`. Otherwise the text depends on this
    machine's folders, and the shortest relative path takes its place.
    """
    text = os.readlink(link)
    steps = accumulate(Path(text).parts, Path.joinpath, initial=link.parent)
    if not os.path.isabs(text) and all(_real(step).is_relative_to(trees[0].real) for step in steps):
        return text
    real = _real(link)
    for tree in trees:
        if real.is_relative_to(tree.real):
            return os.path.relpath(Path("/", tree.name, real.relative_to(tree.real)), Path("/", name).parent)
    return None


def _outside_tree(link: Path, name: str, entered: list[_Tree]) -> _Tree:
    """Return the tree to copy for a link that leads out of the shipped files."""
    real, problem = _real(link), f"cannot ship {link}: it is a link to {os.readlink(link)}"
    if not link.exists():
        raise Invalid(f"{problem}, which is outside the shipped files and does not exist")
    if any(tree.real.is_relative_to(real) for tree in entered):
        raise Invalid(f"{problem}, which contains the link, so a copy would never end")
    return _Tree(real, name)


def _real(path: str | os.PathLike[str]) -> Path:
    """Resolve a path's links. Unlike `Path.resolve`, this accepts a loop of links."""
    return Path(os.path.realpath(path))


def require_utf8(path: Path, name: str) -> None:
    """Raise `Invalid` unless `name`, at which `path` would arrive, is UTF-8."""
    if name != name.encode(errors="replace").decode():
        raise Invalid(f"cannot ship {os.fsencode(path).decode(errors='backslashreplace')}: its name is not UTF-8")
