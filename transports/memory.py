"""A link within one process."""

from typing import Self

from transports import frames
from transports.link import Link


class MemoryLink(Link):
    """One end of a pair. Frames arrive on a later turn of the loop, as they would from a socket."""

    other: Self

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        near, far = cls(), cls()
        near.other, far.other = far, near
        return near, far

    def send(self, frame: bytes) -> None:
        frames.check_size(len(frame))
        if not self.closed.done():
            self.closed.get_loop().call_soon(self.other.deliver, frame)

    async def drain(self) -> None:
        """Nothing waits in memory for longer than a turn of the loop."""

    def _hang_up(self) -> None:
        self.closed.get_loop().call_soon(self.other.close, "closed by the other end")
