"""The order in which release 0.1 reviews job dependencies: all in one command, and each job once per edge to it."""

from collections import deque
from collections.abc import Callable, Iterable


def review_all(names: Iterable[str], followers: Callable[[str], Iterable[str]], review: Callable[[str], bool]) -> None:
    """Review the named jobs and their direct followers, and then the followers of each job whose state changed.

    `review` reviews one job, and returns whether that job's state changed.
    """
    pending = deque(each for name in names for each in (name, *followers(name)))
    while pending:
        if review(name := pending.popleft()):
            pending += followers(name)
