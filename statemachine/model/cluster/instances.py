"""What a node says about its own process in a handshake.

The rules that use this are in `identity.py`. It is separate so that a client can import the handshake without importing
the model's tables.
"""

from msgspec.structs import replace

from statemachine.kernel import Record
from transports.address import Address


class Instance(Record):
    """One start of a node, with a random ID."""

    id: str
    address: Address
    earlier: tuple[str, ...] = ()
    """The IDs of the data directory's earlier instances, from the last one known to have been accepted."""
    generation: int = 0
    """The generation that the cluster gave the data directory's last accepted instance."""
    in_place: bool = False
    """Whether the data directory was neither copied nor rebooted since it was last accepted.

    If so, all of its earlier instances have ended.
    """

    def accepted(self, generation: int | None) -> "Instance":
        """Return this instance as it is once the cluster has accepted it.

        `generation` is None if the cluster does not track instances yet, in which case the earlier ones stay listed.
        """
        if generation is None:
            return replace(self, in_place=True)
        return replace(self, earlier=(), generation=generation, in_place=True)
