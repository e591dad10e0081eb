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
    """The request is too large for one command. Nothing has changed."""


class RetryLater(Unavailable, Rejected):
    """The command must wait for work that is going on in other commands. Clients send it again by themselves."""


def collect(items: Iterable[T]) -> Steps[list[T]]:
    """The items of a lazy iterable, one in each step."""
    found = []
    for item in items:
        found.append(item)
        yield
    return found


def finish(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def within(limit: int, steps: Steps[T], refusal: str) -> T:
    """The result, or `TooMuchWork` with the message `refusal` if that takes more than `limit` steps."""
    try:
        for _ in range(limit + 1):
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    raise TooMuchWork(refusal)


async def in_slices(steps: Steps[T], pause: Callable[[], Awaitable[None]]) -> T:
    """The state may change at each pause, so `steps` should read a `FrozenView`."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        await pause()
