"""Keeps forked children from inheriting a node's lock and ports, which they would hold after the node has stopped."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache

_descriptors: set[int] = set()


@contextlib.contextmanager
def not_inherited(descriptor: int) -> Iterator[None]:
    """Make `descriptor` refer to /dev/null in any child process that is forked during the block."""
    _register()
    _descriptors.add(descriptor)
    try:
        yield
    finally:
        _descriptors.discard(descriptor)


@cache
def _register() -> None:
    os.register_at_fork(after_in_child=_redirect_to_null)


def _redirect_to_null() -> None:
    """Point the descriptors at /dev/null. They are not closed, because their owners may close them later."""
    null = os.open(os.devnull, os.O_RDONLY)
    while _descriptors:
        os.dup2(null, _descriptors.pop(), inheritable=False)
    os.close(null)
