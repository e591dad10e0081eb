"""Reads the files, folders and links that a job ships.

A link to something that is shipped too stays a link. A link to anything else is replaced by a copy of its target,
because the target would not exist on the node.
"""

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


def read(roots: Iterable[str | os.PathLike[str]]) -> list[tuple[ShippedFile, bytes]]:
    """Return everything to ship for these paths, each with its content. Regular files come first."""
    found: list[tuple[ShippedFile, bytes]] = []
    room = MAX_FILE_BYTES
    try:
        given = [(Path(root), _Tree(_real(root), Path(os.path.abspath(root)).name)) for root in roots]
        trees = [tree for _, tree in given]
        for root, tree in given:
            for path, shipped in _walk(root, tree.name, [tree], trees):
                data = b""
                if shipped.is_regular:
                    with path.open("rb") as file:
                        data = file.read(room + 1)
                room -= len(data)
                if room < 0 or len(found) == MAX_FILES:
                    raise TooLarge(f"the shipped files are over the limit of 64 MiB or {MAX_FILES:,} files")
                found.append((shipped, data))
    except OSError as error:
        raise Invalid(f"cannot ship {error.filename}: {error.strerror}") from None
    return sorted(found, key=lambda each: not each[0].is_regular)


def _walk(path: Path, name: str, entered: list[_Tree], given: list[_Tree]) -> Iterator[tuple[Path, ShippedFile]]:
    """Yield what to ship for `path`, which is followed if it is a link.

    `entered` are the trees that the walk is inside, innermost first. `given` are the trees that the job names.
    """
    mode = path.stat().st_mode
    _require_utf8(path, name)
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
            _require_utf8(child, f"{child_name}/{target}")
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


def _require_utf8(path: Path, name: str) -> None:
    if name != name.encode(errors="replace").decode():
        raise Invalid(f"cannot ship {os.fsencode(path).decode(errors='backslashreplace')}: its name is not UTF-8")
