"""An image built from busybox, and nodes that each have a network namespace with no route to the outside."""

import contextlib
import ctypes
import json
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from raftctl.runner.drivers.containers.paths import delete_namespace
from raftctl.runner.drivers.programs import Programs
from raftctl.runner.linux import cgroups
from tests.system.faults.host import require_root_and, system
from tests.system.faults.network import Network
from tests.system.harness import TIMEOUT, eventually
from tests.system.processes import descendants
from tests.system.services import rigs as services

IMAGE = "cluster.local/box:1"
VOLATILE = Path("/run/raftctl")
_APPLETS = "sh cat echo env head httpd id ls pwd seq sleep tail test touch true wget"
_SERVE = 'echo -n "$VERSION" >index.html; cat index.html >slow; trap exit TERM; echo serving; httpd -f -p 8000 & wait'
_libc = ctypes.CDLL(None, use_errno=True)


def build_image(folder):
    """Build an OCI layout whose entry point is `echo entry`, and whose default argument is `default`."""
    require_root_and("containerd", "ctr", "runc", "docker-registry", "busybox", "umoci", "skopeo")
    if Programs().plugins("bridge", "host-local") is None:
        pytest.skip("needs the CNI plugins")
    root, layout = folder / "root", folder / "oci"
    for name in ("bin", "etc", "srv"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in _APPLETS.split():
        (root / "bin" / applet).symlink_to("busybox")
    (root / "etc/passwd").symlink_to("/srv/accounts")  # As in an image that Nix has built.
    (root / "srv/accounts").write_text("root:x:0:0::/root:/bin/sh\napp:x:1234:4321::/srv:/bin/sh\n")
    image = "--image", f"{layout}:1"
    system("umoci", "init", "--layout", layout)
    system("umoci", "new", *image)
    system("umoci", "insert", *image, root, "/")
    defaults = "entrypoint=echo", "entrypoint=entry", "cmd=default", "env=BAKED=in", "env=KEPT=in", "workingdir=/srv"
    system("umoci", "config", *image, *(f"--config.{each}" for each in defaults))
    return layout


class Hosts(Network):
    """Nodes in separate network namespaces. Closing this also removes what killed nodes leave on the machine."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._nodes = []
        self._made.callback(self._sweep)

    def add(self, *options, role="manager", through=(), host=None, **details):
        """Return a node on a new host. `through` is a command prefix for each of the node's commands."""
        host = host or self.add_host()
        add = self._cluster.add if role == "manager" else self._cluster.add_runner
        self._nodes.append(
            add("--cpu", "8", *options, listen=host.at(7444), prefix=(*host.prefix, *through), **details)
        )
        return self._nodes[-1]

    def _sweep(self):
        for node in self._nodes:
            for path in (VOLATILE / node.id).glob("netns/*"):
                delete_namespace(path)
            shutil.rmtree(VOLATILE / node.id, ignore_errors=True)
            for receipt in node.data_dir.glob("containers/receipts/[!.]*"):
                cgroups.remove(json.loads(receipt.read_text())["cgroups"])


def fill_registry(node, layout):
    node.run("registry", "enable")
    node.run("image", "push", layout, IMAGE)


def push_variant(node, layout, *settings, links=None, members=(), name=None):
    """Push the image with other settings, and with a further layer of links and other members. Returns its name."""
    name = name or f"cluster.local/variant:{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory() as folder:
        image = "--image", f"{shutil.copytree(layout, f'{folder}/oci')}:1"
        with tarfile.open(f"{folder}/layer.tar", "w") as layer:
            for path, target in (links or {}).items():
                link = tarfile.TarInfo(path)
                link.type, link.linkname = tarfile.SYMTYPE, str(target)
                layer.addfile(link)
            for member in members:
                layer.addfile(member)
        if links or members:
            system("umoci", "raw", "add-layer", *image, f"{folder}/layer.tar")
        system("umoci", "config", *image, *(f"--config.{each}" for each in settings))
        node.run("image", "push", f"{folder}/oci", name)
    return name


@contextlib.contextmanager
def inside(node):
    """Move this thread, and the threads that it starts, into the node's network namespace."""
    with open("/proc/thread-self/ns/net") as own, open(node.prefix[1].removeprefix("--net=")) as other:
        assert _libc.setns(other.fileno(), 0) == 0
        try:
            yield
        finally:
            assert _libc.setns(own.fileno(), 0) == 0


def page(client, server, port):
    """Fetch a page from a port of `server`'s host, as seen from `client`'s host, waiting until the port answers."""
    with inside(client):
        return eventually(lambda: services.answer(services.host_of(server), port))


def output(*words):
    env = {"PATH": Programs().path}
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=TIMEOUT, env=env).stdout


def web(version="1", *, publish=None, **fields):
    port = {"target": 8000} | ({"publish": publish} if publish else {})
    own = {"image": IMAGE, "command": _SERVE, "ports": {"http": port}, "health": {"http": "/", "interval": "200ms"}}
    return services.web(version, **own | fields)


def finish(node, **fields):
    """Run a job with one slot to its end. Returns its task, and what that printed."""
    name = f"job-{secrets.token_hex(3)}"
    services.apply(node, {"name": name, "image": IMAGE} | fields, "--wait", code=None)
    with node.connect() as client:
        [task] = client.jobs.tasks(name)
    return task, node.run("task", "logs", task.id, code=None).stdout


def why(node, name):
    return " ".join(node.run("job", "why", name).stdout.split())


def containerd_of(node):
    return next(iter(descendants(node.pid, "containerd")), None)


def holdings(node):
    """Return the resources that containers hold on this node, according to the kernel, CNI and containerd."""
    volatile, host = VOLATILE / node.id, node.prefix[:2]
    ctr = "ctr", "--address", volatile / "containerd.sock", "--namespace", f"raftctl-{node.id}"
    snapshotters = ("overlayfs", "native") if volatile.exists() else ()
    snapshots = [output(*ctr, "snapshots", "--snapshotter", kind, "ls") for kind in snapshotters]
    tasks = {f"raftctl-{path.parent.name}" for path in node.data_dir.glob("tasks/*/*")}
    own_groups = [own for *_, own in cgroups._hierarchies(Path("/proc/self"))]
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    found = {
        "addresses": [path.name for path in node.data_dir.glob("containers/addresses/[0-9]*")],
        "namespaces": [path.name for path in volatile.glob("netns/*")],
        "devices": [line for line in output(*host, "ip", "-br", "link").splitlines() if line.startswith("veth")],
        "mounts": [line for line in mounts if node.id in line or f"{node.data_dir}/" in line],
        "snapshots": [line for line in "".join(snapshots).splitlines() if "Active" in line],
        "cgroups": [path for own in own_groups for path in own.glob("raftctl-*") if path.name in tasks],
        "forwards": [line for line in output(*host, "nft", "list", "ruleset", "ip").splitlines() if "elements" in line],
    }
    return {kind: things for kind, things in found.items() if things}
