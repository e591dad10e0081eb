"""What a hook may do while its node leads. The replica provides it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.tables import Index, K, Table
from statemachine.kernel.views import View


class AsyncLeadership(Protocol):
    """One term of this node's leadership."""

    @property
    def view(self) -> View:
        """The state as this node has applied it. It may change at each `await`."""

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Propose a command. It takes effect in this term or not at all."""

    def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        """Yields at once, and again whenever one of `tables` has changed since the last yield."""

    def deadlines(self, index: Index[K, Any]) -> AsyncIterator[tuple[K, ...]]:
        """Yields the keys whose value in `index` the cluster clock has reached, and keeps that clock running."""


Hook = Callable[[AsyncLeadership], Awaitable[None] | AsyncIterator[None]]
"""A coroutine function, which is cancelled on demotion, or an async generator, which is then resumed."""
