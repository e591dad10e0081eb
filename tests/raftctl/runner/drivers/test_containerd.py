"""The flags that are passed to each version of `ctr`, using a fake one."""

from types import SimpleNamespace

import pytest

from raftctl.runner.drivers.containers.containerd import Containerd
from raftctl.runner.drivers.programs import Programs


@pytest.mark.parametrize(
    ("offered", "expected"),
    [
        ("--all-metadata", ""),
        ("--all-metadata --local", "--local "),
        ("--skip-metadata --local", "--local --skip-metadata "),
    ],
    ids=["1.6", "1.7", "2"],
)
async def test_ctr_itself_pulls_and_only_for_this_platform(tmp_path, offered, expected):
    script = f'#!/bin/sh\ncase "$*" in *--help) echo " {offered} ";; *) echo "$*" >{tmp_path}/called;; esac\n'
    (tmp_path / "ctr").write_text(script)
    (tmp_path / "ctr").chmod(0o755)
    paths = SimpleNamespace(persistent=tmp_path, namespace="n")
    containerd = Containerd(Programs(str(tmp_path)), paths, f"{tmp_path}/sock")

    await containerd.pull("cluster.local/web:1", [], b"", {})

    assert (tmp_path / "called").read_text().endswith(f" images pull {expected}cluster.local/web:1\n")
