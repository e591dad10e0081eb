"""Wires together all that a node runs tasks with: its runner, drivers, disks and published ports."""

import contextlib

from raftctl.daemon import setup
from raftctl.daemon.config import Options
from raftctl.runner import inherited_tasks, orphans
from raftctl.runner.disks.manager import VolumeManager
from raftctl.runner.disks.mounts import MountManager
from raftctl.runner.disks.transfer import VolumeSender
from raftctl.runner.disks.volumes import Volumes
from raftctl.runner.drivers.containers.driver import ContainerDriver
from raftctl.runner.drivers.containers.paths import ContainerPaths
from raftctl.runner.drivers.containers.runtime import ContainerRuntime
from raftctl.runner.drivers.fingerprint import DriverStatuses
from raftctl.runner.drivers.process import ProcessDriver
from raftctl.runner.drivers.programs import Programs
from raftctl.runner.drivers.registry import RegistryDriver
from raftctl.runner.ingress import Ingress
from raftctl.runner.launcher import Launcher, NodeIdentity
from raftctl.runner.linux.cgroups import Cgroups
from raftctl.runner.runner import Runner
from raftctl.runner.space_monitor import SpaceMonitor
from raftctl.runner.spawner import Spawner
from raftctl.runner.state import StateStore
from statemachine.client.rpc.client import Caller
from statemachine.model.disks import leases
from statemachine.node.heartbeat import SHUTDOWN_TIMEOUT
from statemachine.node.local import NodeContext
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.types import HealthCheck
from statemachine.replica.api import connection_limits
from statemachine.runtime import files
from statemachine.runtime.concurrency import race

_PORTS_TIMEOUT, _CLEARING_TIMEOUT = 3.0, 10.0


class Agent:
    def __init__(
        self, site: NodeContext, options: Options, caller: Caller, ledger: StateStore, spawner: Spawner
    ) -> None:
        directory, node, listen_host = site.directory, site.node, site.endpoint.listen.host
        directory.tasks.mkdir(mode=0o700, exist_ok=True)
        files.sync_directory(directory.path)
        self._caller, self._node_id, self._driver_statuses = caller, node.id, DriverStatuses()
        place = NodeIdentity(node.id, node.name, site.address.host, site.local_host())
        cgroups, volumes, programs = Cgroups.discover(), Volumes(directory.disks), Programs(options.release_dir)
        self._mount_manager = MountManager(caller, node.name, volumes)
        self._sender = VolumeSender(volumes, self._mount_manager)
        self._volume_manager = VolumeManager(caller, node.name, volumes, self._mount_manager)
        hosts = place.host, place.local_host
        runtime = ContainerRuntime(
            caller, programs, ContainerPaths(directory, node), self._driver_statuses, options.containerd, hosts
        )
        self._containers = ContainerDriver(caller, runtime, cgroups)
        drivers = {
            "process": ProcessDriver(cgroups),
            "container": self._containers,
            "registry": RegistryDriver(caller, programs, self._driver_statuses, listen_host),
        }
        launcher = Launcher(caller, place, cgroups, self._mount_manager, SpaceMonitor(caller, directory.tasks), drivers)
        self.runner = Runner(directory.tasks, ledger, spawner, launcher, setup.retention(options))
        self._ingress = Ingress(caller, listen_host)
        self.checks = [
            self._tasks_check,
            cgroups.check,
            self._ingress.check,
            self._containers.check,
            runtime.hosts.check,
        ]

    async def run(self) -> None:
        await race(
            self.runner.run(self._caller, self._node_id),
            self._tend_volumes(),
            self._ingress.run(),
            self._driver_statuses.report_changes(self._caller),
        )

    async def give_up_inherited_tasks(self) -> None:
        """Before `run`, for a directory that has been copied or rebooted."""
        arguments = self._caller, self._node_id, self.runner.root
        self._mount_manager.left_to_expire = await inherited_tasks.shared_leases(*arguments)
        await inherited_tasks.report_unstarted_as_lost(*arguments)

    @property
    def has_inherited_leases(self) -> bool:
        return bool(self._mount_manager.left_to_expire)

    async def await_inherited_leases(self) -> None:
        """Wait until the leases that another copy may still be using have lapsed."""
        if tokens := self._mount_manager.left_to_expire:
            async with contextlib.aclosing(self._caller.follow(leases.by_node, self._node_id)) as updates:
                async for held in updates:
                    if all(lease.token not in tokens for lease in held.values()):
                        return

    async def answer(self, request: requests.ForNodeFiles) -> object:
        match request:
            case requests.ReadOutput():
                return await self.runner.output.read_output(request)
            case requests.ReadFiles():
                return await self.runner.output.read_files(request)
            case requests.ReadVolume():
                await self.runner.has_adopted.wait()
                return await self._sender.read(request)

    async def await_ports(self) -> None:
        await self._ingress.await_ports(_PORTS_TIMEOUT)

    async def leave_tasks_running(self) -> None:
        await self._mount_manager.extend_leases(SHUTDOWN_TIMEOUT)

    async def end_tasks(self) -> None:
        await self.runner.stop_tasks()
        await self.runner.await_reports(SHUTDOWN_TIMEOUT)
        await self._mount_manager.await_releases(SHUTDOWN_TIMEOUT)
        await self._containers.container_gc.await_done(_CLEARING_TIMEOUT)

    def _tasks_check(self) -> HealthCheck:
        check = orphans.tasks_check(self.runner.count_running())
        if not self.runner.waiting:
            return check
        cause = f"{self.runner.waiting} wait for file descriptors. {connection_limits.how_to_raise_limit()}"
        return HealthCheck(check.name, check.ok, f"{check.detail}, and {cause}")

    async def _tend_volumes(self) -> None:
        await self.runner.has_adopted.wait()
        await self._volume_manager.run(self._node_id)
