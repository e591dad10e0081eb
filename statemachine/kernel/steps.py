"""Long computations over the state, written as generators that yield after each small piece of work.

One such function serves three callers. `finish` runs it to its end. A command runs it `within` a limit, which gives the
same answer on every replica. A query or a hook runs it `in_slices`, and the event loop does other work in between.
"""

from collections.abc import Awaitable, Callable, Generator, Iterable
from typing import TypeVar

from statemachine.kernel.errors import Rejected, TooLarge, Unavailable

T = TypeVar("T")

Steps = Generator[None, None, T]


class TooMuchWork(TooLarge):
    """The request needs more work than one command may do. Nothing has changed."""


class RetryLater(Unavailable, Rejected):
    """A command must wait for work that other commands are doing. Clients retry it automatically."""


def collect(items: Iterable[T]) -> Steps[list[T]]:
    """Return the items of a lazy iterable as a list, taking one in each step."""
    found = []
    for item in items:
        found.append(item)
        yield
    return found


def finish(steps: Steps[T]) -> T:
    """Run `steps` to the end without pausing, and return the result."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def within(limit: int, steps: Steps[T], refusal: str) -> T:
    """Return the result of `steps`, or raise `TooMuchWork(refusal)` if that takes more than `limit` steps."""
    try:
        for _ in range(limit + 1):
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    raise TooMuchWork(refusal)


async def in_slices(steps: Steps[T], pause: Callable[[], Awaitable[None]]) -> T:
    """Run `steps`, awaiting `pause` after each. The state may change then, so `steps` must read a `FrozenView`."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        await pause()
