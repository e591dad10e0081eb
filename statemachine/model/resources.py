"""CPU and memory, counted in integers so that every replica's sums agree."""

from statemachine.kernel.records import Record


class Resources(Record):
    millicores: int = 0
    memory: int = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(self.millicores + other.millicores, self.memory + other.memory)

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(max(0, self.millicores - other.millicores), max(0, self.memory - other.memory))

    def fits_in(self, room: "Resources") -> bool:
        return self.millicores <= room.millicores and self.memory <= room.memory

    def within(self, most: "Resources") -> "Resources":
        return Resources(max(0, min(self.millicores, most.millicores)), max(0, min(self.memory, most.memory)))


MOST = Resources(10**9, 2**60 - 1)
"""That a task may need, or a node offer. So the sum of all nodes' cores can be encoded."""
