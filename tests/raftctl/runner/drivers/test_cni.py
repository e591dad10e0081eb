"""How errors of a CNI plugin are reported, using a fake plugin."""

from types import SimpleNamespace

import pytest

from raftctl.runner.drivers.containers.cni import PLUGINS, Cni
from raftctl.runner.drivers.programs import ProgramFailed, Programs


async def test_a_plugin_that_also_logs_is_quoted_with_its_details(tmp_path):
    answer = '{"code": 11, "msg": "no lock", "details": "it is held"}'
    for name in PLUGINS:
        (tmp_path / name).write_text(f"#!/bin/sh\necho chatter >&2; echo '{answer}'; exit 1\n")
        (tmp_path / name).chmod(0o755)
    cni = Cni(Programs(str(tmp_path)), SimpleNamespace(namespaces=tmp_path))

    with pytest.raises(ProgramFailed, match=r"^CNI says: no lock: it is held$"):
        await cni.delete("task", "{}")
