"""Tasks' output is printed in slot order, however it arrives, and also when a node has been away."""

import asyncio
import random
from types import SimpleNamespace

import pytest

import statemachine as sm
from raftctl.cli.support.outputs import Outputs


def cluster_with(output, short=()):
    """Return a client whose short outputs are those of the tasks in `short`, each of which has printed its ID."""

    async def short_outputs(tasks, _):
        return {task.id: f"{task.id}\n".encode() for task in tasks if task.id in short}

    return SimpleNamespace(jobs=SimpleNamespace(output=output, short_outputs=short_outputs))


@pytest.mark.parametrize("held_in_memory", [0, 100, 2**20])
async def test_short_and_long_outputs_are_printed_in_slot_order(capfd, monkeypatch, held_in_memory):
    async def output(task, *_, **__):
        asked.append(int(task))
        yield task.encode()
        yield b"\n"

    monkeypatch.setattr("raftctl.cli.support.outputs._HELD_IN_MEMORY", held_in_memory)
    asked, slots = [], random.Random(1).sample(range(300), 300)
    async with Outputs(cluster_with(output, {str(slot) for slot in slots if slot % 7}), "stdout") as outputs:
        for slot in slots:
            outputs.add(SimpleNamespace(id=str(slot), slot=slot, node="ab"[slot % 2]))
            await asyncio.sleep(0)

    assert capfd.readouterr().out.split() == [str(slot) for slot in range(300)]
    assert sorted(asked) == list(range(0, 300, 7))


@pytest.mark.parametrize(("patient", "printed"), [(True, "1"), (False, "")], ids=["run", "job logs"])
async def test_a_node_that_was_away_is_asked_again_only_by_one_who_follows_the_job(capfd, patient, printed):
    async def output(task, *_, **__):
        if task == "0":
            raise sm.OutputMissing("its node is down", with_node=True)
        yield task.encode()

    async with Outputs(cluster_with(output), "stdout", patient=patient) as outputs:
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

    async with Outputs(cluster_with(output), "stdout") as outputs:
        for slot in (1, 0):
            outputs.add(SimpleNamespace(id=str(slot), slot=slot, node="ada"))

    assert [*seen, capfd.readouterr().out] == ["0a ", "0b 1a 1b "]
