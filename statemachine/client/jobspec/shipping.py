"""Reads the files, folders and links that a job ships.

A link to something that is shipped too stays a link. A link to anything else is replaced by a copy of its target,
because the target would not exist on the node.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from statemachine.kernel.errors import Invalid, TooLarge
from statemachine.model.jobs.spec import MAX_FILE_BYTES, MAX_FILES, ShippedFile


class _Tree(NamedTuple):
    """A file or folder that is shipped whole: its path with every link resolved, and the name that it arrives as."""

    real: Path
    name: str


def find(roots: Iterable[str | os.PathLike[str]]) -> list[tuple[Path, ShippedFile]]:
    """Return everything to ship for these paths, each with its local path. Regular files come first."""
    return _find([(Path(root), Path(os.path.abspath(root)).name) for root in roots])


def find_as(path: Path, name: str) -> list[tuple[Path, ShippedFile]]:
    """Like `find`, for one file or folder that arrives at the path `name`."""
    return _find([(path, name)])


def read(found: Iterable[tuple[Path, ShippedFile]]) -> Iterator[tuple[ShippedFile, bytes]]:
    """Yield each entry with its content."""
    room = MAX_FILE_BYTES
    for number, (path, shipped) in enumerate(found):
        data = b""
        if shipped.is_regular:
            with _shipping_errors(), path.open("rb") as file:
                data = file.read(room + 1)
        room -= len(data)
        if room < 0 or number == MAX_FILES:
            raise TooLarge(f"the shipped files are over the limit of 64 MiB or {MAX_FILES:,} files")
        yield shipped, data


def _find(roots: list[tuple[Path, str]]) -> list[tuple[Path, ShippedFile]]:
    with _shipping_errors():
        given = [(root, _Tree(_real(root), name)) for root, name in roots]
        trees = [tree for _, tree in given]
        found = [entry for root, tree in given for entry in _walk(root, tree.name, [tree], trees)]
    return sorted(found, key=lambda entry: not entry[1].is_regular)


@contextlib.contextmanager
def _shipping_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot ship {error.filename}: {error.strerror}") from None


def _walk(path: Path, name: str, entered: list[_Tree], given: list[_Tree]) -> Iterator[tuple[Path, ShippedFile]]:
    """Yield what to ship for `path`, which is followed if it is a link.

    `entered` are the trees that the walk is inside, innermost first. `given` are the trees that the job names.
    """
    mode = path.stat().st_mode
    require_utf8(path, name)
    if path.is_file():
        yield path, ShippedFile(name, executable=bool(mode & 0o100))
        return
    if not path.is_dir():
        raise Invalid(f"cannot ship {path}: it is neither a file nor a folder")
    if not (children := sorted(path.iterdir())):
        yield path, ShippedFile(name, is_folder=True)
    for child in children:
        child_name = f"{name}/{child.name}"
        if not child.is_symlink():
            yield from _walk(child, child_name, entered, given)
        elif target := _shipped_target(child, child_name, [*entered, *given]):
            require_utf8(child, f"{child_name}/{target}")
            yield child, ShippedFile(child_name, link=target)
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
