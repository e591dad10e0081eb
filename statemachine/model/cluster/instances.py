"""What a node says of its own process, in its greetings. `identity.py` has the rules that use it."""

from msgspec.structs import replace

from statemachine.kernel.records import Record
from transports.address import Address


class Instance(Record):
    """One start of a node."""

    id: str
    address: Address
    earlier: tuple[str, ...] = ()
    """The instances that its directory has started, from the last one that the cluster is known to have accepted."""
    generation: int = 0
    """What the cluster gave that instance, or this one."""
    in_place: bool = False
    """Its directory has not been copied or rebooted since it was last accepted. So every earlier instance has ended."""

    def accepted(self, generation: int | None) -> "Instance":
        """This instance, once the cluster has accepted it. With no generation, it cannot tell instances apart yet."""
        if generation is None:
            return replace(self, in_place=True)
        return replace(self, earlier=(), generation=generation, in_place=True)
