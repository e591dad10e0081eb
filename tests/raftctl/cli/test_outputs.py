"""What is printed of a node's output, when the node has been away."""

import asyncio
from types import SimpleNamespace

import pytest

import statemachine as sm
from raftctl.cli.support.outputs import Outputs


@pytest.mark.parametrize(("patient", "printed"), [(True, "1"), (False, "")], ids=["run", "job logs"])
async def test_a_node_that_was_away_is_asked_again_only_by_one_who_follows_the_job(capfd, patient, printed):
    async def output(task, *_, **__):
        if task == "0":
            raise sm.OutputMissing("its node is down", with_node=True)
        yield task.encode()

    cluster = SimpleNamespace(jobs=SimpleNamespace(output=output))
    async with Outputs(cluster, "stdout", patient=patient) as outputs:
        for slot in (0, 1):
            outputs.add(SimpleNamespace(id=str(slot), slot=slot, node="ada"))

    out, err = capfd.readouterr()
    assert (out, outputs.complete) == (printed, False)
    assert "output of slot 0 is missing: its node is down" in err


async def test_the_slot_that_is_next_is_printed_as_it_arrives_and_a_later_one_waits(capfd):
    seen, has_later_begun, has_first_ended = [], asyncio.Event(), asyncio.Event()

    async def output(task, *_, **__):
        yield f"{task}a ".encode()
        if task == "0":
            await has_later_begun.wait()
            seen.append(capfd.readouterr().out)
            has_first_ended.set()
        else:
            has_later_begun.set()
            await has_first_ended.wait()
        yield f"{task}b ".encode()

    async with Outputs(SimpleNamespace(jobs=SimpleNamespace(output=output)), "stdout") as outputs:
        for slot in (1, 0):
            outputs.add(SimpleNamespace(id=str(slot), slot=slot, node="ada"))

    assert [*seen, capfd.readouterr().out] == ["0a ", "0b 1a 1b "]
