"""Amounts of CPU, memory and disk space. They are integers, so that every replica computes the same sums."""

from statemachine.kernel import Record


class Resources(Record):
    """What a task needs, or what a node has or uses. Memory and disk space are in bytes. Subtraction stops at zero."""

    millicores: int = 0
    memory: int = 0
    disk_space: int = 0
    """Always zero in a node's capacity, as other programs share its disk. See `cluster/disk_space.py`."""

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
        """Return whether this much CPU and memory fits in `room`. Disk space is checked separately."""
        return self.millicores <= room.millicores and self.memory <= room.memory

    def within(self, most: "Resources") -> "Resources":
        """Return the CPU and memory, each clamped to the range from zero to its amount in `most`."""
        return Resources(max(0, min(self.millicores, most.millicores)), max(0, min(self.memory, most.memory)))


MAX_RESOURCES = Resources(10**9, 2**60 - 1, 2**60 - 1)
"""The most that a task may need or a node may offer. The limit keeps the sum over all nodes encodable."""
