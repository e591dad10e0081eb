"""Dialling, on virtual time. A host's name says how it responds, and its port after how many milliseconds."""

import asyncio

import pytest

from statemachine.runtime.concurrency import settle
from statemachine.testing.simulator.world import World
from transports.address import Address
from transports.dialling import first_to_answer
from transports.memory import MemoryLink


class Dialler:
    def __init__(self, *addresses):
        self.world, self.addresses = World(), list(map(Address.parse, addresses))
        self.started, self.abandoned, self.links = [], [], {}
        self.task = self.world.loop.create_task(first_to_answer(self.addresses, self._dial))

    def winner(self):
        """Return the address that answered first, after the losing attempts have had time to end."""
        assert self.world.run(60, self.task.done)
        address, link = self.task.result()
        assert link is self.links[str(address)]
        return str(address)

    def open_links(self):
        return [address for address, link in self.links.items() if not link.closed.done()]

    async def _dial(self, address):
        self.started.append(round(self.world.now, 2))
        try:
            await asyncio.sleep(address.port / 1000)
        except asyncio.CancelledError:
            self.abandoned.append(str(address))
            if address.host != "answers-regardless":
                raise
        if address.host == "refuses":
            raise ConnectionRefusedError(str(address))
        self.links[str(address)] = MemoryLink.pair()[0]
        return self.links[str(address)]


def test_an_address_that_answers_promptly_is_the_only_one_dialled():
    dialler = Dialler("answers:100", "answers:1")

    assert (dialler.winner(), dialler.started) == ("answers:100", [0])


def test_a_refusal_is_followed_by_the_next_address_at_once():
    dialler = Dialler("refuses:10", "refuses:20", "answers:1")

    assert (dialler.winner(), dialler.started) == ("answers:1", [0, 0.01, 0.03])


async def test_dials_that_end_at_once_as_eager_tasks_may_are_still_tried_in_turn():
    addresses, link = [Address("refuses", 1), Address("answers", 1)], MemoryLink.pair()[0]

    def dial(address):
        ended = asyncio.get_running_loop().create_future()
        settle(ended, link if address.host == "answers" else OSError("no route"))
        return ended

    assert await first_to_answer(addresses, dial) == (addresses[1], link)


def test_slow_addresses_are_overtaken_and_abandoned():
    dialler = Dialler("answers:5000", "answers:6000", "answers:1")

    assert (dialler.winner(), dialler.started) == ("answers:1", [0, 0.2, 0.4])
    assert dialler.abandoned == ["answers:5000", "answers:6000"]


def test_a_slow_address_still_wins_if_the_others_fail():
    assert Dialler("answers:1500", "refuses:1").winner() == "answers:1500"


def test_if_all_fail_the_error_is_the_first_addresss():
    with pytest.raises(ConnectionRefusedError, match="refuses:500"):
        Dialler("refuses:500", "refuses:1", "refuses:900").winner()


def test_a_link_that_comes_too_late_is_closed():
    dialler = Dialler("answers-regardless:5000", "answers:1")

    assert dialler.winner() == "answers:1"
    assert (len(dialler.links), dialler.open_links()) == (2, ["answers:1"])


def test_a_caller_that_gives_up_leaves_no_dial_running_and_no_link_open():
    dialler = Dialler("answers-regardless:5000", "answers:6000")
    dialler.world.run(1)

    dialler.task.cancel()

    assert dialler.world.run(1, dialler.task.cancelled)
    assert (len(dialler.abandoned), len(dialler.links), dialler.open_links()) == (2, 1, [])
