import asyncio
from random import Random

import pytest

from raftctl.cli.support.values import parse_amount, parse_gpus
from raftctl.runner.devices import nvidia
from raftctl.runner.drivers.programs import Programs
from statemachine.model import devices
from statemachine.model.devices import Devices, Gpu
from tests.raftctl.runner.devices.stand_in import install, listing, uuid

FOUR = nvidia.parse(listing(4))
WITH_MIG = (
    listing(2)
    + "  MIG 3g.40gb     Device  0: (UUID: MIG-11111111-0984-50db-83a3-7e549eb60883)\n"
    + f"  MIG 1g.10gb     Device  1: (UUID: MIG-{uuid(1)}/7/0)\n"
)


def chosen(found, option, **environment):
    gpus, problem = nvidia.choose(found, option and parse_gpus(option), environment)
    return ",".join(gpu.name for gpu in gpus), bool(problem)


@pytest.mark.parametrize(
    ("option", "visible", "expected"),
    [
        (None, None, ("0,1,2,3", False)),
        ("2", None, ("0,1", False)),
        ("0,2", None, ("0,2", False)),
        ("3,", None, ("3", False)),
        (f"{uuid(2)[:12]},2", None, ("2", False)),
        ("5", None, ("0,1,2,3", True)),
        ("0,7", None, ("0", True)),
        ("GPU-0000", None, ("", True)),
        (None, "3,1", ("3,1", False)),
        (None, "0,2,-1,1", ("0,2", False)),
        (None, uuid(3), ("3", False)),
        (None, "", ("", False)),
        ("1", "2,3", ("2", False)),
        ("0,1", "2,3", ("0,1", False)),
    ],
)
def test_the_option_and_the_daemons_own_variable_select_the_gpus(option, visible, expected):
    assert chosen(FOUR, option, **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})) == expected


def test_without_nvidia_smi_only_the_option_gives_gpus():
    assert chosen(None, None, CUDA_VISIBLE_DEVICES="1") == ("", False)
    assert chosen(None, "2") == ("0,1", False)
    assert chosen(None, "1", CUDA_VISIBLE_DEVICES="4,5") == ("4", False)


def test_cudas_indexes_are_not_guessed_among_gpus_of_several_models():
    mixed = FOUR | {Gpu("4", uuid(4)): "NVIDIA T400"}

    assert chosen(mixed, None, CUDA_VISIBLE_DEVICES="1") == ("", True)
    assert chosen(mixed, None, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == ("1", False)


def test_mig_instances_replace_their_gpu():
    assert chosen(nvidia.parse(WITH_MIG), None) == ("0,1:0,1:1", False)
    assert chosen(nvidia.parse(WITH_MIG), "1,") == ("1:0,1:1", False)


def test_any_damaged_listing_gives_devices_that_the_cluster_accepts():
    random, lines = Random(0), WITH_MIG.splitlines()
    for _ in range(500):
        text = list("\n".join(random.choices(lines, k=5)))
        for _ in range(3):
            text[random.randrange(len(text))] = random.choice("01:,( \n٣\0")
        devices.check(Devices(nvidia.choose(nvidia.parse("".join(text)), None, {})[0]))


@pytest.mark.parametrize(
    ("output", "then", "count", "cause"),
    [(listing(1), "echo no handle for gpu 1 >&2; exit 15", 1, "no handle"), ("", "sleep 60", 0, "did not end")],
)
def test_a_failing_or_hung_nvidia_smi_gives_what_it_listed_and_the_cause(
    tmp_path, monkeypatch, output, then, count, cause
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if not output:
        monkeypatch.setattr(nvidia, "_TIMEOUT", 0.05)

    gpus, problem = asyncio.run(nvidia.find(Programs(str(install(tmp_path, output, then))), 2))

    assert len(gpus) == count and cause in problem


def test_a_container_gets_only_its_own_gpus_whatever_its_image_asks_for():
    image = {"NVIDIA_VISIBLE_DEVICES": "all", "DOCKER_RESOURCE_GPU": "0", "NVIDIA_DRIVER_CAPABILITIES": "video"}

    assert nvidia.container_variables([Gpu("3", "GPU-x")], image) == {
        "NVIDIA_VISIBLE_DEVICES": "GPU-x",
        "CUDA_VISIBLE_DEVICES": "0",
        "NVIDIA_DRIVER_CAPABILITIES": "video",
    }


@pytest.mark.parametrize("text", ["", ",", "-1", "65", "0,0", "0,,1", "00,0", "all", "٣"])
def test_a_bad_list_of_gpus_is_refused(text):
    with pytest.raises(ValueError, match=r"GPU twice|is not"):
        parse_gpus(text)


@pytest.mark.parametrize("text", ["licence", "=1", "licence=-1", "licence=1.5", "gpu=1", "a b=1", "a=" + "9" * 20])
def test_a_bad_amount_is_refused(text):
    with pytest.raises(ValueError, match=r"NAME=N|cannot name|must be from"):
        parse_amount(text)


def test_the_use_of_a_gpu_is_unknown_where_nvidia_smi_gives_no_number():
    found = nvidia.parse_usage("0, 50, 1, 2\n1, [N/A], 0, 2\n3, 9, 9, 9\nNo devices", [Gpu("0"), Gpu("1"), Gpu("2:0")])

    assert [(gpu.utilization, gpu.memory) for gpu in found] == [(0.5, 2**20), (None, 0), (None, None)]
