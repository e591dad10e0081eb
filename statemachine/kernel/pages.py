"""Splits a long sequence into pages that are bounded in both items and bytes."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_pages(items: Iterable[T], size_of: Callable[[T], int], max_items: int, max_bytes: int) -> Iterator[list[T]]:
    """Yield non-empty pages. Each ends with the item that reaches a limit, and no item is read ahead of its page."""
    page, size = list[T](), 0
    for item in items:
        page.append(item)
        size += size_of(item)
        if size >= max_bytes or len(page) >= max_items:
            yield page
            page, size = [], 0
    if page:
        yield page
