"""Running the external programs that drivers need."""

import asyncio

import pytest
import uvloop

from raftctl.runner.drivers.programs import ProgramFailed, Programs


def test_a_program_may_end_before_it_is_given_its_input():
    async def run_many():
        return await asyncio.gather(*(Programs().run("true", feed=b"unread") for _ in range(20)))

    assert uvloop.run(run_many()) == [b""] * 20


async def test_a_program_that_fails_is_quoted():
    with pytest.raises(ProgramFailed, match=r"^its input$"):
        await Programs().run("sh", "-c", "cat >&2; exit 1", feed=b"its input\n")
