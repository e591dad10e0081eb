"""What is printed of a node's output, when the node has been away."""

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
