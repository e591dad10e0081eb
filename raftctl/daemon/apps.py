"""`--app MODULE:NAME`: a user's `App` in the daemon."""

import contextlib
import importlib
import os
import sys
from typing import Self

from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid, StorageError
from statemachine.node.directory import DataDirectory, Document, read_document, write_document


class AppSource(Document, frozen=True):
    module: str
    name: str
    directory: str
    """Where the option was typed. The module is looked for there first, also after a restart."""

    @classmethod
    def parse(cls, text: str) -> Self:
        module, _, name = text.strip().partition(":")
        if not all(part.isidentifier() for part in (*module.split("."), name)):
            raise ValueError(f"{text!r} is not MODULE:NAME, such as bank:app")
        return cls(module, name, os.getcwd())


def remember(directory: DataDirectory, given: AppSource | None) -> None:
    """An app that is given at each start is written only once, so that the node can start on a full disk."""
    path = directory.path / "app.json"
    with contextlib.suppress(StorageError):  # A damaged file is replaced.
        if given == read_document(path, AppSource):
            return
    if given:
        write_document(path, given)


def load(directory: DataDirectory, given: AppSource | None) -> tuple[App, ...]:
    """The app that is given, or else the one that this node had."""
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
