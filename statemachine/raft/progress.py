"""Flow control: a leader's record of the entries that are in flight to one follower."""

from collections import deque


class Progress:
    """A leader's record of the broadcasts and bytes that it has sent to one follower, and of which were answered."""

    def __init__(self) -> None:
        self.answered = 0
        """The number of the leader's latest broadcast that the follower has answered."""
        self.rewound = 0
        """The number of the last broadcast before the follower's next index was moved back.

        The follower's rejections of that broadcast and of earlier ones are ignored.
        """
        self.in_flight = 0
        """The bytes of entries that have been sent and not answered."""
        self._sent: deque[tuple[int, int]] = deque()

    def sent(self, round: int, size: int) -> None:
        self._sent.append((round, size))
        self.in_flight += size

    def answer(self, round: int) -> None:
        self.answered = max(self.answered, round)
        self._forget(round)

    def rewind(self, round: int) -> None:
        self.rewound = round
        self._forget(round)

    def _forget(self, round: int) -> None:
        while self._sent and self._sent[0][0] <= round:
            self.in_flight -= self._sent.popleft()[1]
