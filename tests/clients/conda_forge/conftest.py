"""Installs the clients from conda-forge, once, in a folder that git ignores."""

import shutil
import subprocess
from pathlib import Path

import pytest

_PREFIX = Path(__file__).parents[3] / ".peers" / "clients"
_PACKAGES = {
    "kube-apiserver": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "traefik": "traefik=3",
    "coredns": "coredns",
}


@pytest.fixture(scope="session")
def installed():
    """The folder that holds the programs."""
    if not all((_PREFIX / "bin" / program).exists() for program in _PACKAGES):
        if not shutil.which("micromamba"):
            pytest.exit(f"micromamba is missing. Put it on PATH, so that it can install {', '.join(_PACKAGES)}.", 1)
        channel = "--override-channels", "--channel=conda-forge"
        subprocess.run(["micromamba", "create", "-qy", "-p", _PREFIX, *channel, *_PACKAGES.values()], check=True)
    return _PREFIX / "bin"
