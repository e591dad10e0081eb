"""A container's network namespace and address, through the CNI plugins."""

import contextlib
import ipaddress
from pathlib import Path

import msgspec

from raftctl.runner.drivers.containers.paths import ContainerPaths, delete_namespace
from raftctl.runner.drivers.programs import ProgramFailed, Programs

PLUGINS = "bridge", "host-local"
_VERSION = "0.3.1"
"""Later ones require that the result of an ADD be kept for its DEL, which these plugins have no use for."""


class _Ip(msgspec.Struct):
    address: str


class _Result(msgspec.Struct):
    ips: list[_Ip]


class _Refusal(msgspec.Struct):
    msg: str
    details: str = ""


class Cni:
    def __init__(self, programs: Programs, paths: ContainerPaths) -> None:
        self._programs, self._paths = programs, paths
        self.folder = programs.plugins(*PLUGINS)

    def config(self, subnet: ipaddress.IPv4Network, mtu: int) -> str:
        """What adds a container must be kept, and given again to delete it."""
        allocator = {
            "type": "host-local",
            "ranges": [[{"subnet": str(subnet), "gateway": str(subnet[1])}]],
            "routes": [{"dst": "0.0.0.0/0", "gw": str(subnet[1])}],
            "dataDir": str(self._paths.persistent),
        }
        bridge = {"type": "bridge", "bridge": self._paths.bridge, "mtu": mtu, "hairpinMode": True, "ipam": allocator}
        return msgspec.json.encode({"cniVersion": _VERSION, "name": "addresses", **bridge}).decode()

    async def add(self, task: str, config: str) -> tuple[Path, str]:
        """Its namespace, and its address."""
        (namespace := self._paths.namespaces / task).touch()
        await self._programs.run("unshare", f"--net={namespace}", "ip", "link", "set", "lo", "up")
        result = msgspec.json.decode(await self._call("ADD", task, config, str(namespace)), type=_Result)
        return namespace, result.ips[0].address.partition("/")[0]

    async def delete(self, task: str, config: str) -> None:
        """A namespace that a reboot has taken, or that this daemon can't see, takes its device along."""
        namespace = self._paths.namespaces / task
        await self._call("DEL", task, config, str(namespace) if namespace.is_mount() else "")
        delete_namespace(namespace)

    async def _call(self, command: str, task: str, config: str, namespace: str) -> bytes:
        given = {
            "COMMAND": command,
            "CONTAINERID": task,
            "NETNS": namespace,
            "IFNAME": "eth0",
            "PATH": self.folder or "",
        }
        env = {f"CNI_{name}": value for name, value in given.items()}
        try:
            return await self._programs.run(f"{self.folder}/bridge", feed=config.encode(), env=env)
        except ProgramFailed as error:
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                refusal = msgspec.json.decode(error.stdout, type=_Refusal)
                raise ProgramFailed(": ".join(filter(None, ("CNI says", refusal.msg, refusal.details)))[:400]) from None
            raise
