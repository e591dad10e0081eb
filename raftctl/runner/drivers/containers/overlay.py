"""This node's part of the containers' network: a bridge, a VXLAN tunnel to the other nodes, and nftables rules.

Each peer's subnet is routed to a made-up neighbour on the tunnel, whose frames are sent to that peer's host.
"""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from raftctl.runner.drivers.containers.paths import ContainerPaths
from raftctl.runner.drivers.programs import ProgramFailed, Programs
from raftctl.runner.errors import cause_of
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Rejected
from statemachine.model.containers import subnets
from statemachine.model.containers.subnets import Subnet
from statemachine.protocol.requests.cluster import AssignSubnet
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, race
from transports.address import Address, as_ip, is_loopback

T = TypeVar("T")
VXLAN_PORT = 4789
_VXLAN_OVERHEAD = 70
"""Over IPv6. Every node allows for that, so that all have the same MTU."""
_REPAIR_INTERVAL = 30.0
"""Reloading a firewall, or the network, may undo what was set up."""


class _Route(msgspec.Struct):
    dst: str
    dev: str = ""


class _Neighbour(msgspec.Struct):
    dst: str = ""
    mac: str = ""


class _Address(msgspec.Struct):
    local: str = ""
    prefixlen: int = 0


class _Device(msgspec.Struct):
    addr_info: list[_Address] = []


class Overlay:
    def __init__(self, caller: Caller, programs: Programs, paths: ContainerPaths, host: str, local_host: str) -> None:
        self._caller, self._programs, self._paths = caller, programs, paths
        self._host, self._local_host = host, local_host
        self._plan = subnets.DEFAULT_NETWORK
        self._subnets: dict[str, Subnet] | None = None
        self._forwards: Callable[[], dict[int, Address]] = dict
        self._changed, self._rules_turn = Signal(), asyncio.Lock()
        self._written: str | None = None
        """The rules that the kernel has, or None if that is in doubt."""
        self.subnet: ipaddress.IPv4Network | None = None
        self.mtu = 1500 - _VXLAN_OVERHEAD
        self.forwards_ports = False
        """Whether a port of this node's address can lead to a container. One on loopback or IPv6 can't."""

    async def await_use(self) -> None:
        async with contextlib.aclosing(self._caller.follow(subnets.networks, "")) as updates:
            async for rows in updates:
                if "" in rows and rows[""].in_use:
                    self._plan = rows[""]
                    return

    async def run(self, forwards: Callable[[], dict[int, Address]], tell: Callable[[str | None], None]) -> None:
        """`tell` hears why it can't be used, or None when it can."""
        self._forwards = forwards
        await race(self._follow_plan(), self._follow_subnets(), self._keep_up(tell))

    async def write_rules(self) -> None:
        """All in one transaction, if they have changed. Connections that are open keep their translation."""
        async with self._rules_turn:
            if self.subnet and (rules := self._rules(self.subnet)) != self._written:
                written = None
                try:
                    await self._programs.run("nft", "-f", "-", feed=rules.encode())
                    written = rules
                finally:
                    self._written = written
                    self._changed.fire()

    async def _follow_plan(self) -> None:
        async for rows in self._caller.follow(subnets.networks, ""):
            self._plan = rows.get("", self._plan)
            self._changed.fire()

    async def _follow_subnets(self) -> None:
        async for rows in self._caller.follow(subnets.everything, subnets.ALL):
            self._subnets = dict(rows)
            self._changed.fire()

    async def _keep_up(self, tell: Callable[[str | None], None]) -> None:
        pauses = Backoff()
        await self._changed.until(lambda: self._subnets is not None)
        while True:
            seen, self._written = (self._plan, self._subnets), None
            try:
                await self._set_up()
            except (Rejected, OSError, msgspec.DecodeError) as error:
                tell(cause_of(error))
                await self._changed.until(partial(self._differs_from, seen), next(pauses))
            else:
                tell(None)
                pauses.reset()
                await self._changed.until(partial(self._needs_repair, seen), _REPAIR_INTERVAL)

    def _needs_repair(self, seen: object) -> bool:
        return self._written is None or self._differs_from(seen)

    def _differs_from(self, seen: object) -> bool:
        return (self._plan, self._subnets) != seen

    async def _set_up(self) -> None:
        paths, assigned = self._paths, self._subnets or {}
        routes = await self._list(_Route, "ip", "-4", "-j", "route")
        self._require_clear(routes)
        host = await _resolve(self._host)
        if (own := assigned.get(paths.node_id)) is None or own.host != host:
            own = await retry(partial(self._caller.request, AssignSubnet(host)))
        subnet, local = ipaddress.IPv4Network(own.cidr), await _resolve(self._local_host)
        self.mtu, self.forwards_ports = _mtu_at(local) - _VXLAN_OVERHEAD, not is_loopback(host) and ":" not in host
        paths.make()
        await self._set_up_bridge(subnet)
        here = {host, *_own_addresses()}
        peers = [each for each in assigned.values() if each.host not in here and not is_loopback(each.host)]
        reachable = [peer for peer in peers if (":" in peer.host) == (":" in host)]
        if reachable or paths.tunnel in psutil.net_if_stats():
            await self._set_up_tunnel(subnet, host, local, reachable)
        self.subnet = subnet
        await self.write_rules()

    def _require_clear(self, routes: list[_Route]) -> None:
        """A route that is wider than the range, such as 10.0.0.0/8, would lose some of its hosts too."""
        whole = ipaddress.IPv4Network(self._plan.range)
        for route in routes:
            if route.dst == "default" or route.dev.startswith(self._paths.device_prefix):
                continue
            if (theirs := ipaddress.IPv4Network(route.dst, strict=False)).prefixlen > 1 and theirs.overlaps(whole):
                raise ProgramFailed(
                    f"the range {whole} overlaps this host's route to {theirs} on {route.dev or 'no device'}. "
                    "Pick another with `raftctl network --range`"
                )

    async def _set_up_bridge(self, subnet: ipaddress.IPv4Network) -> None:
        bridge, wanted = self._paths.bridge, _Address(str(subnet[1]), subnet.prefixlen)
        if bridge not in psutil.net_if_stats():  # With no address of its own, it would take one from a container.
            await self._ip([f"link add {bridge} address {_mac(bridge)} mtu {self.mtu} type bridge"])
        devices = await self._list(_Device, "ip", "-4", "-j", "addr", "show", "dev", bridge)
        stale = [each for device in devices for each in device.addr_info if each.local and each != wanted]
        steps = [f"addr del {each.local}/{each.prefixlen} dev {bridge}" for each in stale]
        await self._ip(
            [*steps, f"addr replace {wanted.local}/{wanted.prefixlen} dev {bridge}", f"link set {bridge} up"]
        )
        if (switch := Path("/proc/sys/net/ipv4/ip_forward")).read_text().strip() != "1":
            switch.write_text("1")

    async def _set_up_tunnel(self, subnet: ipaddress.IPv4Network, host: str, local: str, peers: list[Subnet]) -> None:
        tunnel, known = self._paths.tunnel, psutil.net_if_addrs().get(self._paths.tunnel)
        steps = []
        if known is None or all(each.address != _mac(host) for each in known):  # This host's address has changed.
            kind = f"vxlan id {int(self._paths.cluster_tag, 16)} dstport {VXLAN_PORT} local {local} nolearning"
            steps += [f"link del {tunnel}"] * bool(known)
            steps.append(f"link add {tunnel} address {_mac(host)} mtu {self.mtu} type {kind}")
        await self._ip([*steps, f"link set {tunnel} up"])
        hops = {peer.cidr: peer.cidr.partition("/")[0] for peer in peers}
        routes = await self._list(_Route, "ip", "-4", "-j", "route", "show", "dev", tunnel)
        neighbours = await self._list(_Neighbour, "ip", "-4", "-j", "neigh", "show", "dev", tunnel)
        steps = [f"route del {route.dst} dev {tunnel}" for route in routes if route.dst not in hops]
        steps += (f"neigh del {each.dst} dev {tunnel}" for each in neighbours if each.dst not in hops.values())
        for peer in peers:
            steps.append(f"neigh replace {hops[peer.cidr]} lladdr {_mac(peer.host)} dev {tunnel} nud permanent")
            steps.append(f"route replace {peer.cidr} via {hops[peer.cidr]} dev {tunnel} onlink src {subnet[1]}")
        hosts = {_mac(peer.host): peer.host for peer in peers}
        entries = await self._list(_Neighbour, "bridge", "-j", "fdb", "show", "dev", tunnel)
        forwarding = [f"fdb del {each.mac} dev {tunnel} self" for each in entries if each.dst and each.mac not in hosts]
        forwarding += (f"fdb replace {mac} dev {tunnel} dst {peer} self permanent" for mac, peer in hosts.items())
        await self._ip(forwarding, "bridge")
        await self._ip(steps)

    def _rules(self, subnet: ipaddress.IPv4Network) -> str:
        table = f"ip {self._paths.table}"
        elements = ", ".join(f"{port} : {to.host} . {to.port}" for port, to in self._forwards().items())
        listed = f"elements = {{ {elements} }}" if elements else ""
        forward = "ip daddr != 127.0.0.0/8 fib daddr type local dnat ip addr . port to tcp dport map @ports"
        return f"""
            table {table}
            delete table {table}
            table {table} {{
                map ports {{ type inet_service : ipv4_addr . inet_service; {listed} }}
                chain arriving {{ type nat hook prerouting priority -100; {forward}; }}
                chain local {{ type nat hook output priority -100; {forward}; }}
                chain leaving {{
                    type nat hook postrouting priority 100
                    ip saddr {subnet} ip daddr != {self._plan.range} masquerade
                    ip saddr {subnet} ip daddr {subnet} ct status dnat masquerade
                }}
            }}
        """

    async def _ip(self, steps: list[str], program: str = "ip") -> None:
        if steps:
            await self._programs.run(program, "-batch", "-", feed="\n".join([*steps, ""]).encode())

    async def _list(self, kind: type[T], *command: str) -> list[T]:
        rows: list[object] = msgspec.json.decode(await self._programs.run(*command) or b"[]")
        return [msgspec.convert(row, kind) for row in rows]


async def _resolve(host: str) -> str:
    if as_ip(host):
        return host
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _own_addresses() -> dict[str, str]:
    """Each with its device."""
    return {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}


def _mtu_at(address: str) -> int:
    device = psutil.net_if_stats().get(_own_addresses().get(address, ""))
    return min(1500, device.mtu) if device else 1500


def _mac(seed: str) -> str:
    return "02:" + blake2b(seed.encode(), digest_size=5).digest().hex(":")
