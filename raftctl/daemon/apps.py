"""Loads the user's `App` that `--app MODULE:NAME` names, and remembers the option between starts."""

import contextlib
import importlib
import os
import sys
from typing import Self

from statemachine.kernel import App
from statemachine.kernel.errors import Invalid, StorageError
from statemachine.node.directory import DataDirectory, Document, read_document, write_document


class AppSource(Document, frozen=True):
    """Where to import a user's `App` from. It is stored in `app.json`."""

    module: str
    name: str
    directory: str
    """The working directory in which `--app` was given. It is searched first for the module, also after a restart."""

    @classmethod
    def parse(cls, text: str) -> Self:
        module, _, name = text.strip().partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), name)):
            raise ValueError(f"{text!r} is not MODULE:NAME, such as bank:app")
        return cls(module, name, os.getcwd())


def remember(directory: DataDirectory, given: AppSource | None) -> None:
    """Save the app's source for later starts. An unchanged one is not written, so a node can start on a full disk."""
    path = directory.path / "app.json"
    with contextlib.suppress(StorageError):  # A damaged file is replaced.
        if given == read_document(path, AppSource):
            return
    if given:
        write_document(path, given)


def load(directory: DataDirectory, given: AppSource | None) -> tuple[App, ...]:
    """Import the given app, or else the one that this node remembers. The result is empty if there is neither."""
    source = given or read_document(directory.path / "app.json", AppSource)
    if source is None:
        return ()
    sys.path.insert(0, source.directory)
    try:
        app = getattr(importlib.import_module(source.module), source.name)
    except Exception as error:
        raise Invalid(f"cannot load {source.module}:{source.name} from {source.directory}: {error!r}") from None
    if not isinstance(app, App):
        raise Invalid(f"{source.module}:{source.name} is not a statemachine.App")
    return (app,)
