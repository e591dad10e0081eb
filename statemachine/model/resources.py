"""CPU, memory and disk space, counted in integers so that every replica's sums agree."""

from statemachine.kernel.records import Record


class Resources(Record):
    millicores: int = 0
    memory: int = 0
    disk_space: int = 0
    """No part of a node's capacity, since other programs use its disk too. See `disk_space.py`."""

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(
            self.millicores + other.millicores, self.memory + other.memory, self.disk_space + other.disk_space
        )

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(
            max(0, self.millicores - other.millicores),
            max(0, self.memory - other.memory),
            max(0, self.disk_space - other.disk_space),
        )

    def fits_in(self, room: "Resources") -> bool:
        """Whether the CPU and the memory fit."""
        return self.millicores <= room.millicores and self.memory <= room.memory

    def within(self, most: "Resources") -> "Resources":
        return Resources(max(0, min(self.millicores, most.millicores)), max(0, min(self.memory, most.memory)))


MAX_RESOURCES = Resources(10**9, 2**60 - 1, 2**60 - 1)
"""That a task may need, or a node offer. So the sum of all nodes' cores can be encoded."""
