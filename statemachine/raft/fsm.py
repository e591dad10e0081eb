"""What the engine replicates."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from statemachine.raft.storage.snapshots import Loader


class Dump(Protocol):
    def __iter__(self) -> Iterator[bytes]: ...
    def close(self) -> None: ...


class Fsm(Protocol):
    @property
    def index(self) -> int:
        """The last entry applied."""

    @property
    def size(self) -> int:
        """About how many bytes a dump takes."""

    @property
    def digest(self) -> str:
        """A hash of the state."""

    @property
    def ran_user_code(self) -> bool:
        """Whether the last entry applied ran code that may be edited before the entry is replayed."""

    def describe(self, payloads: Iterable[bytes]) -> str:
        """Name the code that these entries run, for an error message."""

    def apply(self, payload: bytes | None) -> Any:
        """Apply the next entry, and return what its proposer is told. None stands for an entry of Raft's own."""

    def dump(self) -> Dump:
        """The state as it is now, in pages that can be taken while entries are applied."""

    def loader(self) -> Loader[Any]: ...

    def adopt(self, state: Any, index: int) -> None:
        """Replace the state by one that a loader has built."""
