"""Creates and deletes a container's network namespace and address, with the CNI plugins."""

import contextlib
import ipaddress

import msgspec

from raftctl.runner.drivers.containers.paths import ContainerPaths, delete_namespace
from raftctl.runner.drivers.programs import ProgramFailed, Programs

PLUGINS = "bridge", "host-local"
_VERSION = "0.3.1"
"""The version of the CNI specification that the plugins are called with.

Later versions require the result of an ADD to be kept for its DEL, which these plugins don't need.
"""


class _Ip(msgspec.Struct):
    """One address in a CNI plugin's result."""

    address: str


class _Result(msgspec.Struct):
    """The JSON that a CNI plugin prints after a successful ADD."""

    ips: list[_Ip]


class _PluginError(msgspec.Struct):
    """The JSON that a CNI plugin prints when it fails."""

    msg: str
    details: str = ""


class Cni:
    """Runs the `bridge` plugin, with `host-local` for address allocation."""

    def __init__(self, programs: Programs, paths: ContainerPaths) -> None:
        self._programs, self._paths = programs, paths
        self.folder = programs.plugins(*PLUGINS)

    def config(self, subnet: ipaddress.IPv4Network, mtu: int) -> str:
        """Return the CNI configuration for this node's subnet. `delete` needs the same text that `add` was given."""
        allocator = {
            "type": "host-local",
            "ranges": [[{"subnet": str(subnet), "gateway": str(subnet[1])}]],
            "routes": [{"dst": "0.0.0.0/0", "gw": str(subnet[1])}],
            "dataDir": str(self._paths.persistent),
        }
        bridge = {"type": "bridge", "bridge": self._paths.bridge, "mtu": mtu, "hairpinMode": True, "ipam": allocator}
        return msgspec.json.encode({"cniVersion": _VERSION, "name": "addresses", **bridge}).decode()

    async def add(self, task: str, config: str) -> str:
        """Create a task's network namespace, connect it to the bridge, and return its IP address."""
        (namespace := self._paths.namespaces / task).touch()
        await self._programs.run("unshare", f"--net={namespace}", "ip", "link", "set", "lo", "up")
        result = msgspec.json.decode(await self._call("ADD", task, config, str(namespace)), type=_Result)
        return result.ips[0].address.partition("/")[0]

    async def delete(self, task: str, config: str) -> None:
        """Free a task's address and delete its namespace. If the namespace is gone, so is its network device."""
        namespace = self._paths.namespaces / task
        await self._call("DEL", task, config, str(namespace) if namespace.is_mount() else "")
        delete_namespace(namespace)

    async def _call(self, command: str, task: str, config: str, namespace: str) -> bytes:
        env = {
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": task,
            "CNI_NETNS": namespace,
            "CNI_IFNAME": "eth0",
            "CNI_PATH": self.folder or "",
        }
        try:
            return await self._programs.run(f"{self.folder}/bridge", feed=config.encode(), env=env)
        except ProgramFailed as error:
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                failure = msgspec.json.decode(error.stdout, type=_PluginError)
                raise ProgramFailed(": ".join(filter(None, ("CNI says", failure.msg, failure.details)))[:400]) from None
            raise
