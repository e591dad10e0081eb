"""Checks for what fault injection needs from the machine: root, and some system programs."""

import os
import shutil
import subprocess

import pytest

from tests.system.harness import TIMEOUT

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def require_root_and(*programs):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if missing := [program for program in programs if not shutil.which(program, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


def system(*words):
    words = [str(word) for word in words]
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT, env={"PATH": _PATH})
    assert done.returncode == 0, f"{' '.join(words)} exited {done.returncode}:\n{done.stderr}"
