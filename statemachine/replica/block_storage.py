"""Where a manager keeps its blocks: the interface, and one in memory. `node/block_files.py` uses a disk."""

from typing import NamedTuple, Protocol

from statemachine.model.files import manifest


class Block(NamedTuple):
    """A block's content, which has been checked against its address, and its plain SHA-256."""

    data: bytes
    digest: str

    @classmethod
    def checked(cls, address: str, data: bytes) -> "Block":
        """Raises `ValueError` if the content does not have that address."""
        actual, digest = manifest.hashes(data)
        if actual != address:
            raise ValueError("its content does not match its hash")
        return cls(data, digest)


class BlockStorage(Protocol):
    """Blocks by address. Any method may raise `OSError`."""

    async def read(self, address: str) -> Block | None:
        """Return a block, or None if it is not stored.

        Raises `ValueError` if it is damaged, and `StorageError` if a later release wrote it.
        """

    async def write(self, address: str, data: bytes) -> Block:
        """Store a block, whole or not at all. Raises `ValueError` if the content does not have that address."""

    async def sync(self) -> None:
        """Make every block that has been written survive a power loss."""

    async def missing(self, addresses: list[str]) -> list[str]:
        """Return those of the addresses that are not stored."""

    async def sizes(self) -> dict[str, int]:
        """Return the size of every stored block, by address."""

    async def delete(self, addresses: list[str]) -> None: ...

    def room(self) -> int:
        """Return how many more bytes may be stored."""


class MemoryBlocks:
    """Blocks in memory, for managers that have no disk."""

    def __init__(self, capacity: int = 2**40) -> None:
        self.capacity = capacity
        self.blocks: dict[str, bytes] = {}
        self.unsynced: set[str] = set()

    async def read(self, address: str) -> Block | None:
        return Block.checked(address, self.blocks[address]) if address in self.blocks else None

    async def write(self, address: str, data: bytes) -> Block:
        block = Block.checked(address, data)
        if address not in self.blocks:
            self.unsynced.add(address)
        self.blocks[address] = data
        return block

    async def sync(self) -> None:
        self.unsynced.clear()

    async def missing(self, addresses: list[str]) -> list[str]:
        return [address for address in addresses if address not in self.blocks]

    async def sizes(self) -> dict[str, int]:
        return {address: len(data) for address, data in self.blocks.items()}

    async def delete(self, addresses: list[str]) -> None:
        for address in addresses:
            self.blocks.pop(address, None)

    def room(self) -> int:
        return self.capacity - sum(map(len, self.blocks.values()))

    def lose_unsynced(self) -> None:
        """Forget the blocks that have not been synced, as a power loss may."""
        self.blocks = {address: data for address, data in self.blocks.items() if address not in self.unsynced}
        self.unsynced.clear()
