"""What a hook may do while its node leads. The replica provides it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any, Concatenate, Protocol

from statemachine.kernel.commands import Command, P, T
from statemachine.kernel.public import public
from statemachine.kernel.steps import Steps, in_slices
from statemachine.kernel.tables import Index, K, Table
from statemachine.kernel.views import View, freeze


@public
class AsyncLeadership(Protocol):
    """One term of this node's leadership."""

    @property
    def term(self) -> int:
        """The Raft term of this leadership. Every later leadership, on any node, has a larger one."""

    @property
    def node_name(self) -> str:
        """The name of the node that leads."""

    @property
    def now(self) -> float:
        """The leader's wall time, from the clock that gives commands their `tx.now`. It may step back."""

    @property
    def view(self) -> View:
        """The state as this node has applied it. It may change at each `await`."""

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Propose a command. It takes effect in this term or not at all."""

    def changes(self, *tables: Table[Any, Any]) -> AsyncIterator[None]:
        """Yields at once, and again whenever one of `tables` has changed since the last yield."""

    def changed_keys(self, *tables: Table[Any, Any]) -> AsyncIterator[list[list[Any]]]:
        """As `changes`, with each table's keys: all at first, then those put or deleted since the last yield."""

    def deadlines(self, index: Index[K, Any]) -> AsyncIterator[tuple[K, ...]]:
        """Yields the keys whose value in `index` the cluster clock has reached, and keeps that clock running."""

    async def pause(self) -> None:
        """Let the node do other work, if hooks have had their share of this turn of the event loop."""


async def read_in_slices(
    leader: AsyncLeadership, read: Callable[Concatenate[View, P], Steps[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run a long read on the state as it is now, with pauses."""
    with closing(freeze(leader.view)) as view:
        return await in_slices(read(view, *args, **kwargs), leader.pause)


class Lost(Protocol):
    """Whether something that was held has been lost, in the manner of a `threading.Event`."""

    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


@public
class Leadership(Protocol):
    """One term of this node's leadership, for a blocking hook and the threads that it starts."""

    @property
    def lost(self) -> Lost:
        """Set once this node no longer leads. A hook that is a plain function must return then."""

    def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Propose a command. It takes effect in this term or not at all."""

    def read(self) -> AbstractContextManager[View]:
        """The state as this node has applied it, at one point in time."""


Hook = (
    Callable[[AsyncLeadership], Awaitable[None] | AsyncIterator[None]] | Callable[[Leadership], Iterator[None] | None]
)
"""On demotion, a coroutine is cancelled, and a generator, async or not, is resumed."""
