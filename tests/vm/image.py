"""Builds the virtual machine's disk: Debian with systemd, and this checkout installed as the manual says.

Debian's part is downloaded once, and kept in the user's cache folder. DEBIAN_MIRROR overrides `mmdebstrap`'s mirror.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_SUITE, _PYTHON = "bookworm", "3.11"
_PACKAGES = (
    "systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,polkitd,sudo,kmod,procps,iproute2,nftables,"
    "e2fsprogs,python3,python3-venv,linux-image-cloud-amd64,containerd,runc,containernetworking-plugins,"
    "docker-registry,busybox-static,umoci,skopeo"
)
_PLATFORMS = "manylinux_2_34_x86_64", "manylinux_2_28_x86_64", "manylinux2014_x86_64"
_GUEST_FILES = {
    "agent.py": "usr/local/lib/agent.py",
    "slow_to_stop.py": "usr/local/lib/slow_to_stop.py",
    "agent.service": "etc/systemd/system/agent.service",
    "test-network.service": "etc/systemd/system/test-network.service",
    "fstab": "etc/fstab",
    "logind.conf": "etc/systemd/logind.conf.d/test.conf",
    "system.conf": "etc/systemd/system.conf.d/test.conf",
}
_SET_UP = """
systemd-machine-id-setup
echo guest > /etc/hostname
echo '127.0.0.1 localhost guest' > /etc/hosts
: > /etc/resolv.conf
mkdir -p /srv/remote /var/log/journal
systemctl enable agent test-network
systemctl disable containerd docker-registry apt-daily.timer apt-daily-upgrade.timer e2scrub_reap e2scrub_all.timer
systemctl mask getty.target serial-getty@ttyS0
id raftctl || useradd --system --create-home raftctl
id alice || useradd --create-home --uid 1000 --shell /bin/bash alice
test -x /opt/raftctl/bin/pip || python3 -m venv /opt/raftctl
/opt/raftctl/bin/pip uninstall --yes raftctl
/opt/raftctl/bin/pip install --no-index --find-links /wheels raftctl
ln -sf /opt/raftctl/bin/raftctl /usr/local/bin/
"""


def build(folder):
    """Write the files `disk`, `kernel` and `initrd` into this folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raftctl-vm"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = _debian(cache)
        _download_wheels(folder, root / "wheels")
        for name, target in _GUEST_FILES.items():
            (root / target).parent.mkdir(exist_ok=True)
            shutil.copyfile(Path(__file__).with_name("guest") / name, root / target)
        _run("env", "-i", "PATH=/usr/sbin:/usr/bin", "chroot", root, "sh", "-ec", _SET_UP)
        _run("mkfs.ext4", "-q", "-d", root, folder / "disk", "4G")
        for name, pattern in (("kernel", "vmlinuz-*"), ("initrd", "initrd.img-*")):
            [found] = (root / "boot").glob(pattern)
            shutil.copyfile(found, folder / name)


def _debian(cache):
    root = cache / f"{_SUITE}-{hashlib.sha256(_PACKAGES.encode()).hexdigest()[:12]}"
    if not root.exists():
        partial, mirror = cache / "partial", os.environ.get("DEBIAN_MIRROR", "").split()
        _run("rm", "-rf", "--one-file-system", partial)
        _run("mmdebstrap", "--variant=minbase", f"--include={_PACKAGES}", _SUITE, partial, *mirror)
        partial.rename(root)
    return root


def _download_wheels(folder, wheels):
    """Build the checkout's wheel, and put it and its dependencies for the guest's Python in `wheels`."""
    source, built, pip = folder / "source", folder / "built", (sys.executable, "-m", "pip")
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    shutil.rmtree(wheels, ignore_errors=True)
    _run(*pip, "wheel", "--wheel-dir", built, source)  # This also builds the dependencies that publish no wheel.
    target = "--python-version", _PYTHON, *(f"--platform={each}" for each in _PLATFORMS), "--only-binary=:all:"
    _run(*pip, "download", *target, "--find-links", built, "--dest", wheels, *built.glob("raftctl-*.whl"))


def _run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=os.environ | {"PATH": PATH})
    assert done.returncode == 0, f"{words[0]} exited {done.returncode}:\n{done.stdout}{done.stderr}"
