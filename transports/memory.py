"""A link whose two ends are in the same process and on the same event loop."""

from typing import Self

from transports import frames
from transports.link import Link


class MemoryLink(Link):
    """One end of an in-memory link. Frames arrive on a later iteration of the loop, as they would from a socket."""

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
        """Return at once, because a frame is never queued for longer than one iteration of the loop."""

    def _disconnect(self) -> None:
        self.closed.get_loop().call_soon(self.other.close, "closed by the other end")
