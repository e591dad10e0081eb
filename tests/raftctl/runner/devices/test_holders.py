import asyncio

import pytest

from raftctl.runner.devices import holders
from raftctl.runner.devices.holders import NodeDevices
from raftctl.runner.drivers.programs import Programs
from raftctl.runner.errors import GpuWithdrawn
from statemachine.model.devices import Gpu
from statemachine.model.jobs.spec import JobSpec
from statemachine.runtime.concurrency import running
from tests.raftctl.runner.devices.stand_in import install, listing, uuid

LICENCE = (("licence", 1),)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Programs(str(install(tmp_path, listing(1))))


@pytest.mark.parametrize(("gpus", "counted"), [((Gpu("0", uuid(0)),), ()), ((), LICENCE)])
def test_tasks_that_wait_for_one_device_get_it_one_at_a_time(programs, gpus, counted):
    async def scenario():
        node = NodeDevices(programs, None, dict(LICENCE))
        node.adopt("lost", gpus, counted)
        async with running(node.run()):
            await node.await_search()
            waiting = {asyncio.create_task(node.acquire(name, gpus, counted), name=name) for name in "xy"}
            holder = "lost"
            while waiting:
                assert not (await asyncio.wait(waiting, timeout=0.02))[0]
                node.release(holder)
                (done,), waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                holder = done.get_name()

    asyncio.run(scenario())


def test_a_gpu_that_was_granted_before_a_restart_is_not_used_if_it_is_no_longer_offered(programs):
    async def scenario():
        async with running((node := NodeDevices(programs, None)).run()):
            await node.acquire("task", (Gpu("1", uuid(1)),), ())

    with pytest.raises(GpuWithdrawn):
        asyncio.run(scenario())


def test_a_hung_nvidia_smi_does_not_keep_the_node_from_starting(tmp_path, monkeypatch):
    async def scenario():
        async with running((node := NodeDevices(Programs(str(install(tmp_path, "", "sleep 60"))), None)).run()):
            await node.await_search()
            return node.offered, node.check()

    monkeypatch.setattr(holders, "_START_TIMEOUT", 0.05)
    offered, check = asyncio.run(scenario())

    assert not offered.gpus and "nvidia-smi" in offered.problem and check.ok


@pytest.mark.parametrize(
    ("wanted", "is_upgraded", "own", "expected"),
    [(None, True, None, ""), (None, True, "1", "1"), (0, True, None, None), (None, False, None, None)],
)
def test_what_a_task_sees_that_asked_for_no_gpu(programs, wanted, is_upgraded, own, expected):
    node = NodeDevices(programs, wanted, None, lambda: is_upgraded)

    variables = node.with_variables("task", JobSpec("job", ()), {"CUDA_VISIBLE_DEVICES": own} if own else {})

    assert variables.get("CUDA_VISIBLE_DEVICES") == expected
