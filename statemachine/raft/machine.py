"""What the engine replicates."""

from collections.abc import Iterator
from typing import Any, Protocol

from statemachine.raft.snapshots import Loader


class Dump(Protocol):
    def __iter__(self) -> Iterator[bytes]: ...
    def close(self) -> None: ...


class Machine(Protocol):
    @property
    def index(self) -> int:
        """The last entry applied."""

    @property
    def size(self) -> int:
        """About how many bytes a dump takes."""

    def apply(self, payload: bytes | None) -> Any:
        """Apply the next entry, and return what its proposer is told. None stands for an entry of Raft's own."""

    def dump(self) -> Dump:
        """The state as it is now, in pages that can be taken while entries are applied."""

    def loader(self) -> Loader[Any]: ...

    def adopt(self, state: Any, index: int) -> None:
        """Replace the state by one that a loader has built."""
