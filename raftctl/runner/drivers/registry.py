"""The driver for the cluster's image registry, which runs the CNCF Distribution registry as a process."""

import asyncio
import os
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from raftctl.runner.drivers.fingerprint import DriverStatuses
from raftctl.runner.drivers.process import Driver, PrepareRequest
from raftctl.runner.drivers.programs import Programs
from raftctl.runner.drivers.registry_gc import RegistryCollector
from raftctl.runner.task_directory import Launch, TaskDirectory
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.model.cluster.nodes import DriverStatus
from statemachine.model.containers import registries
from statemachine.model.containers.image_names import CLUSTER_HOST
from statemachine.model.jobs.tasks import Report
from statemachine.protocol.requests.cluster import CertifyRegistry
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop
from transports import certificates

_MISSING = "neither docker-registry nor registry is installed"
_SCRIPT = f"""REGISTRY_HTTP_ADDR="'$1:${registries.PORT.variable}'" exec "$0" serve config.json"""
"""The shell script that starts the registry on its port, which is not known until the supervisor has reserved it.

The registry reads the variable as YAML, so an IPv6 address in brackets needs the quotes.
"""


class RegistryDriver(Driver):
    """Writes the registry's configuration and TLS certificate into the task's working directory.

    While the registry runs on this node, the driver also collects its unused images, and keeps a record in `folder`.
    """

    def __init__(
        self, caller: Caller, programs: Programs, statuses: DriverStatuses, listen_host: str, folder: Path
    ) -> None:
        self._caller, self._host = caller, f"[{listen_host}]" if ":" in listen_host else listen_host
        self._program = programs.find("registry") or programs.find("docker-registry")
        self._collector = RegistryCollector(caller, folder / "unneeded-in-registry.json")
        self._task: str | None = None
        self._has_task = asyncio.Event()
        statuses.set(
            DriverStatus("registry", "ready") if self._program else DriverStatus("registry", "lacking", _MISSING)
        )

    async def prepare(self, request: PrepareRequest, launch: Launch) -> Launch:
        if self._program is None:
            raise NotFound(_MISSING)
        await off_loop(_require_no_links, request.disks[0][1])
        key = certificates.new_key()
        certify = CertifyRegistry(launch.task, certificates.public_key(key))
        certificate, authority = await retry(partial(self._caller.request, certify))
        # There is no token server, so the realm is not a URL, and a client without a token is refused.
        token_auth = {"realm": "raftctl", "service": CLUSTER_HOST, "issuer": CLUSTER_HOST, "rootcertbundle": "ca.crt"}
        config = {
            "version": "0.1",
            "log": {"level": "warn", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(request.disks[0][1])}, "delete": {"enabled": True}},
            "http": {"tls": {"certificate": "tls.crt", "key": "tls.key", "minimumtls": "tls1.2"}},
            "auth": {"token": token_auth},
        }
        contents = {"tls.key": key, "tls.crt": certificate, "ca.crt": authority}
        for name, content in (contents | {"config.json": msgspec.json.encode(config)}).items():
            await off_loop(files.replace, request.directory.work / name, content)
        env = launch.env | {"OTEL_TRACES_EXPORTER": "none"}  # Version 3 would send traces to a collector.
        return replace(launch, command=["/bin/sh", "-c", _SCRIPT, self._program, self._host], env=env)

    async def expose(self, directory: TaskDirectory) -> None:
        """Start collecting. If a user's own job has the registry's name, the cluster permits no collection."""
        launch = directory.launch()
        if launch is None or launch.env.get("RAFTCTL_JOB") != registries.JOB:
            return
        for disk in (path for name, path in launch.env.items() if name.startswith("RAFTCTL_DISK_")):
            self._task, self._collector.disk = launch.task, Path(disk)
            self._has_task.set()

    def clean_up(self, directory: TaskDirectory, report: Report) -> Report:
        if report.task == self._task:
            self._task = self._collector.disk = None
        return report

    async def run(self) -> None:
        await self._has_task.wait()
        await self._collector.run()


def _require_no_links(disk: Path) -> None:
    """Raise `Conflict` if the registry's disk has a symbolic link, which the registry itself never makes.

    The registry runs as the daemon's user, and would serve any file that another job had linked to from its disk.
    """
    for folder, folders, names in os.walk(disk):
        for path in filter(Path.is_symlink, (Path(folder, name) for name in folders + names)):
            raise Conflict(f"its disk has the symbolic link {path.relative_to(disk)}. Delete that link")
