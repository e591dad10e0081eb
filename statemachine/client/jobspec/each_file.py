"""Finds the local files and folders that a job's `each_file` matches, and the path at which each reaches its task.

A match arrives at its path below the pattern's last fixed folder, so `../data/*/a.csv` gives `2024/a.csv`. A pattern
without wildcards keeps only its last component, as a shipped path does.

The standard library's `glob` is not used. It skips a folder that it cannot read, which would silently leave slots out,
and its `**` follows links, which may form a loop.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from statemachine.client.jobspec import shipping
from statemachine.client.jobspec.job import FilePath
from statemachine.kernel.errors import Invalid
from statemachine.model.texts import quoted

_WILDCARD = re.compile(r"[*?[]")
_ANY_DEPTH = "**"


class Match(NamedTuple):
    """A local file or folder, and its path in its task's working directory."""

    path: Path
    name: str

    @property
    def item(self) -> str:
        """The slot's item. A command must not take it for an option."""
        return f"./{self.name}" if self.name.startswith("-") else self.name


def find(patterns: Sequence[FilePath] | FilePath, folder: Path) -> list[Match]:
    """Return each pattern's matches in order of path, without repeats. A relative pattern starts in `folder`."""
    found: dict[str, Match] = {}
    for given in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.fspath(given)
        if not pattern or "\0" in pattern:
            raise Invalid("a pattern cannot be empty, or hold a NUL character")
        try:
            matches = _expand(pattern, folder)
        except OSError as error:
            raise Invalid(f"cannot search {error.filename} for {quoted(pattern, 200)}: {error.strerror}") from None
        if not matches:
            where = "" if os.path.isabs(os.path.expanduser(pattern)) else f" in {folder.absolute()}"
            raise Invalid(f"the pattern {quoted(pattern, 200)} matches no file or folder{where}")
        for match in matches:
            shipping.require_utf8(match.path, match.name)
            found.setdefault(os.path.join(os.path.realpath(match.path.parent), match.path.name), match)
    return list(found.values())


def files_of(matches: Iterable[Match], shared: Iterable[str | os.PathLike[str]]) -> list[shipping.LocalFile]:
    """Return what to ship to each slot, given the paths that every task gets."""
    roots = {Path(os.path.abspath(root)).name: Path(root) for root in shared}
    found = []
    for slot, (path, name) in enumerate(matches):
        top, _, rest = name.partition("/")
        if top not in roots:
            found += [each._replace(shipped=replace(each.shipped, slot=slot)) for each in shipping.find_as(path, name)]
        elif os.path.realpath(roots[top] / rest) != os.path.realpath(path):  # Otherwise every task has it already.
            raise Invalid(f"{path} and the shipped {roots[top]} would both need the name {quoted(top, 200)} in a task")
    return found


def _expand(pattern: str, folder: Path) -> list[Match]:
    parts = Path(os.path.expanduser(pattern)).parts
    while parts and _is_fixed(folder, parts[0]):
        folder, parts = folder / parts[0], parts[1:]
    if ".." in parts:
        raise Invalid(f"the pattern {quoted(pattern, 200)} cannot have `..` after a wildcard")
    if not parts:
        return [Match(folder, Path(os.path.abspath(folder)).name)] if os.path.lexists(folder) else []
    parts += ("*",) * (parts[-1] == _ANY_DEPTH)
    names = sorted(set(_walk(folder, parts)))
    matches = [Match(folder.joinpath(*name), "/".join(name)) for name in names]
    if pattern.endswith(("/", os.sep)):
        return [match for match in matches if match.path.is_dir()]
    if parts[-2:] == (_ANY_DEPTH, "*"):  # With their folders, the files would each be in several slots.
        return [match for match in matches if not match.path.is_dir()]
    return matches


def _is_fixed(folder: Path, part: str) -> bool:
    """Return whether a component is a plain name. `a[1]` is one if it exists, because it cannot match itself."""
    return not _WILDCARD.search(part) or (not fnmatchcase(part, part) and os.path.lexists(folder / part))


def _walk(top: Path, parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the components of each path in `top` that matches. As in a shell, a wildcard skips hidden names."""
    pending, seen = [(tuple[str, ...](), 0)], set()
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        names, matched = step
        if matched == len(parts):
            yield names
        elif (folder := top.joinpath(*names)).is_dir():
            part = parts[matched]
            if not _WILDCARD.search(part):
                pending += [((*names, part), matched + 1)] * _exists(folder / part)
                continue
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if part.startswith(".") or not entry.name.startswith(".")]
            if part == _ANY_DEPTH:
                pending.append((names, matched + 1))
                pending += [((*names, each.name), matched) for each in entries if each.is_dir(follow_symlinks=False)]
            else:
                pending += [((*names, each.name), matched + 1) for each in entries if fnmatchcase(each.name, part)]


def _exists(path: Path) -> bool:
    """Return whether there is anything at a path. Unlike `os.path.lexists`, this raises if it may not look."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True
