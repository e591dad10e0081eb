"""The one virtual machine that all of these tests share. A test that fails shows the end of its journal."""

import contextlib
import os
import platform
import shutil

import pytest

from tests.vm import image
from tests.vm.machine import booted

_PACKAGES = {"qemu-system-x86_64": "qemu-system-x86", "mmdebstrap": "mmdebstrap", "mkfs.ext4": "e2fsprogs"}


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program, path=image.PATH)]:
        pytest.exit(f"some programs are missing. On Debian, run: apt-get install {' '.join(missing)}", 1)
    if os.geteuid() != 0 or platform.machine() != "x86_64":
        pytest.exit("building the virtual machine's disk needs root on an x86-64 machine", 1)
    image.build(folder := tmp_path_factory.mktemp("vm"))
    with booted(folder) as made:
        yield made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (made := getattr(item, "funcargs", {}).get("machine")):
        with contextlib.suppress(OSError, ValueError):
            report.sections.append(("journal", made.attempt("journalctl --no-pager --lines 60").stdout))
    return report
