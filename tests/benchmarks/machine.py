"""Where the figures were taken, and of what."""

import os
import platform
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import psutil

from statemachine.version import VERSION
from tests.benchmarks.sides import nomad


def describe(load_before):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        "raftctl": f"{VERSION} ({_printed('git', 'describe', '--always', '--dirty')})",
        "Python": platform.python_version(),
        "uvloop": _installed("uvloop"),
        "etcd": _printed("etcd", "--version").removeprefix("etcd Version: "),
        "aetcd": _installed("aetcd"),
        "Nomad": _printed(nomad.find() or "nomad", "version").removeprefix("Nomad v"),
        "grpcio": _installed("grpcio"),
    }
    return (
        f"Machine: {len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"data on {_printed('findmnt', '--noheadings', '--output=FSTYPE', '--target', tempfile.gettempdir())}\n"
        f"Load: {load_before:.1f} before, {os.getloadavg()[0]:.1f} after\n"
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}\n"
        "raftctl runs with TLS and fsync, and the peers without TLS. etcd has its defaults; Nomad keeps no task logs.\n"
        "In etcd-api, clients use no TLS on either side, and raftctl's managers still use it among themselves."
    )


def _printed(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def _installed(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "unknown"
