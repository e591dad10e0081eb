"""Exponential back-off, for every loop that waits longer after each failure."""

from typing import Self


class Backoff:
    """An endless iterator of delays in seconds, which start at `first` and double until they reach `longest`.

    The defaults suit a local side effect, such as a mount, that may keep failing until an operator steps in.
    """

    def __init__(self, first: float = 0.5, longest: float = 30.0) -> None:
        self._first, self._longest, self._failures = first, longest, 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> float:
        self._failures += 1
        return self.delay_after(self._failures)

    def reset(self) -> None:
        """Start again from the first delay, as after a success."""
        self._failures = 0

    def delay_after(self, failures: int) -> float:
        """Return the delay that follows this many failures in a row, for a caller that counts them itself."""
        return min(self._first * 2.0 ** min(failures - 1, 64), self._longest)
