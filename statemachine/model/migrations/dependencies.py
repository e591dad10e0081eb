"""The order in which release 0.1 reviews dependencies: all in one command, and a job once for each edge to it."""

from collections import deque
from collections.abc import Callable, Iterable


def review_all(names: Iterable[str], followers: Callable[[str], Iterable[str]], review: Callable[[str], bool]) -> None:
    """`review` returns whether the job's state has changed."""
    pending = deque(each for name in names for each in (name, *followers(name)))
    while pending:
        if review(name := pending.popleft()):
            pending += followers(name)
