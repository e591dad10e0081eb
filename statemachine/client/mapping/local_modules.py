"""Finds the caller's own modules that a function needs, which the nodes lack, and copies their source.

A module is local if it is Python source outside the standard library and the installed packages. Modules that nothing
in the function or its inputs refers to are left out, however they were imported, because they may hold secrets.
"""

import contextlib
import dis
import importlib.machinery
import importlib.util
import shutil
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

_NEVER_SHIPPED = {"__main__", "raftctl", "statemachine", "transports", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}


def imported_by(code: types.CodeType) -> Iterator[str]:
    """Yield the name in each `import` statement of some code, including those in the functions that it defines."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from imported_by(constant)


def copy(names: Iterable[str], folder: Path) -> None:
    """Copy the source of the local ones among these modules, and of those that they import, into `folder`.

    A module in a package brings the `.py` files of its whole top-level package.
    """
    pending, seen = list(names), {"", *_NEVER_SHIPPED}
    while pending:
        if (name := pending.pop().partition(".")[0]) in seen:
            continue
        seen.add(name)
        for source, relative in _sources(name):
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / relative)
            with contextlib.suppress(SyntaxError, ValueError):  # The task reports it, if it imports this file.
                pending += imported_by(compile(source.read_bytes(), source, "exec", dont_inherit=True))


def _sources(name: str) -> list[tuple[Path, Path]]:
    """Return each source file of a top-level module with its path below `sys.path`, or none if it is not local."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        source = Path(spec.origin or "")
        is_local = source.suffix == ".py" and source.is_file() and _INSTALLED.isdisjoint(source.parts)
        return [(source, Path(f"{name}.py"))] if is_local else []
    roots = [root for root in map(Path, spec.submodule_search_locations) if _INSTALLED.isdisjoint(root.parts)]
    found = [(path, name / path.relative_to(root)) for root in roots for path in _importable_files(root)]
    is_compiled = any(path.name.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for path, _ in found)
    return [] if is_compiled else [(path, relative) for path, relative in found if path.suffix == ".py"]


def _importable_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_file():
            yield path
        elif path.name.isidentifier() and not (path.is_symlink() or (path / "pyvenv.cfg").exists()):
            yield from _importable_files(path)
