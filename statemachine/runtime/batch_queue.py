"""A first-in, first-out queue whose items are taken in batches of a limited size."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class BatchQueue(Generic[T]):
    """A queue that hands out batches of at most `batch_bytes` and `batch_cost`.

    An item costs 1 by default, so that `batch_cost` limits the number of items. An item that is over a limit by itself
    gets a batch of its own. The queue's owner bounds how much may wait, by looking at `len()` or `queued_bytes`.
    """

    def __init__(self, batch_bytes: int, batch_cost: int) -> None:
        self._batch_bytes, self._batch_cost = batch_bytes, batch_cost
        self._items: deque[tuple[T, int, int]] = deque()
        self.queued_bytes = 0

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, size: int, cost: int = 1) -> None:
        self._items.append((item, size, cost))
        self.queued_bytes += size

    def take(self, is_wanted: Callable[[T], bool] = lambda _: True) -> list[T]:
        """Remove and return the next batch, dropping unwanted items. It is empty only if nothing wanted is left."""
        batch: list[T] = []
        bytes_left, cost_left = self._batch_bytes, self._batch_cost
        while self._items:
            item, size, cost = self._items[0]
            if batch and (size > bytes_left or cost > cost_left):
                break
            self._items.popleft()
            self.queued_bytes -= size
            if is_wanted(item):
                batch.append(item)
                bytes_left, cost_left = bytes_left - size, cost_left - cost
        return batch
