"""The interfaces through which a hook acts while its node is the leader. `replica/leader/hooks.py` implements them."""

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
    """One term of this node's leadership, as an async hook sees it."""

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
        """Yield at once, and again whenever one of `tables` has changed since the last yield."""

    def changed_keys(self, *tables: Table[Any, Any]) -> AsyncIterator[list[list[Any]]]:
        """Yield the keys of each table: all of them at first, then those put or deleted since the last yield."""

    def deadlines(self, index: Index[K, Any]) -> AsyncIterator[tuple[K, ...]]:
        """Yield the keys whose deadline in `index` the cluster clock has reached, and keep that clock running."""

    async def pause(self) -> None:
        """Let the node do other work, if hooks have had their share of this turn of the event loop."""


async def read_in_slices(
    leader: AsyncLeadership, read: Callable[Concatenate[View, P], Steps[T]], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run a long read on the state as it is now, and let the node do other work between its steps."""
    with closing(freeze(leader.view)) as view:
        return await in_slices(read(view, *args, **kwargs), leader.pause)


@public
class Lost(Protocol):
    """A read-only `threading.Event` that is set once leadership, a lock or a session has been lost."""

    def is_set(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...


@public
class Leadership(Protocol):
    """One term of this node's leadership, for a blocking hook and the threads that it starts."""

    @property
    def lost(self) -> Lost:
        """An event that is set once this node no longer leads. A hook that is a plain function must return then."""

    def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Propose a command. It takes effect in this term or not at all."""

    def read(self) -> AbstractContextManager[View]:
        """Return a context manager for a view of this node's state at one point in time."""


Hook = (
    Callable[[AsyncLeadership], Awaitable[None] | AsyncIterator[None]] | Callable[[Leadership], Iterator[None] | None]
)
"""The kinds of function that can be a hook. When leadership ends, a coroutine is cancelled and a generator is resumed.
"""
