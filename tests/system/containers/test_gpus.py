"""Containers with GPUs, through a stand-in for the NVIDIA Container Toolkit's hook."""

import json
import sys

import pytest

from tests.raftctl.runner.devices.stand_in import install, listing, uuid
from tests.system.containers.rigs import IMAGE, fill_registry

pytestmark = pytest.mark.thorough

HOOK = """#!{python}
import json, os, sys
state = json.load(sys.stdin)
config = json.load(open(state["bundle"] + "/config.json"))
root = f"/proc/{{state['pid']}}/root{{config['root']['path']}}"
seen = [sys.argv[1:], config["process"]["env"], os.path.exists(root + "/bin")]
with open({record!r}, "a") as file:
    print(json.dumps(seen), file=file)
"""
"""It reads what the real hook does, and looks for the container's root where `nvidia-container-cli` would."""


def test_the_toolkits_hook_runs_only_for_a_container_with_gpus_and_is_told_which(hosts, layout, tmp_path):
    hook = install(tmp_path / "bin", listing(2)) / "nvidia-container-runtime-hook"
    hook.write_text(HOOK.format(python=sys.executable, record=str(tmp_path / "calls")))
    hook.chmod(0o755)
    node = hosts.add("--release-dir", tmp_path, "--gpus", "1,")
    fill_registry(node, layout)
    show = "--image", IMAGE, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"

    assert node.run("run", "--gpus", "1", *show).stdout == "0\n"
    node.run("run", "--env", "NVIDIA_VISIBLE_DEVICES=all", *show)

    ((arguments, variables, has_root),) = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert (arguments, has_root) == (["prestart"], True)
    assert f"NVIDIA_VISIBLE_DEVICES={uuid(1)}" in variables
