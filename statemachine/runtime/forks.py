"""Keeps a node's lock and ports from a forked child, which would otherwise hold them after the node has gone."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache

_withheld: set[int] = set()


@contextlib.contextmanager
def not_inherited(descriptor: int) -> Iterator[None]:
    """In a child that is forked during the block, `descriptor` leads nowhere."""
    _register()
    _withheld.add(descriptor)
    try:
        yield
    finally:
        _withheld.discard(descriptor)


@cache
def _register() -> None:
    os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    """The numbers stay taken, because the objects that own them will close them some day."""
    nowhere = os.open(os.devnull, os.O_RDONLY)
    while _withheld:
        os.dup2(nowhere, _withheld.pop(), inheritable=False)
    os.close(nowhere)
