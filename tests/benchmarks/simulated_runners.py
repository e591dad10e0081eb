"""Many runners in one process. Each has a real key, TLS port, uplink and session, and its payloads are timers."""

import asyncio
import resource
from functools import partial
from random import Random

from raftctl.daemon.roles import RunnerRole
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.model.resources import Resources
from statemachine.node import join
from statemachine.node.directory import DataDirectory
from statemachine.node.endpoint import Endpoint
from statemachine.node.heartbeat import Heartbeat
from statemachine.node.local import NodeContext
from statemachine.protocol.join_code import JoinCode
from statemachine.protocol.rpc import refuse_requests
from statemachine.runtime.concurrency import race
from statemachine.testing.simulator.runner import SimulatedRunner
from statemachine.version import VERSION
from tests.system.harness import TIMEOUT
from transports.address import Address, ListenAddress

LABELS = {"payloads": "timers"}
_CAPACITY = Resources(2000, 2**30)
_JOINS_AT_ONCE = 4


async def serve(root, peer, code, names):
    """Join a runner for each name, and keep them all running."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    peer, code, turns = Address.parse(peer), JoinCode.parse(code), asyncio.Semaphore(_JOINS_AT_ONCE)

    async def live(name):
        directory, endpoint = DataDirectory(root / name), Endpoint.bind(ListenAddress(peer.host, 0), None)
        directory.path.mkdir(mode=0o700)
        async with turns:
            await join.join(directory, endpoint, name, peer, code, TIMEOUT, (), embedded=False)
        await _attend(NodeContext(directory, directory.require_node(), endpoint))

    await asyncio.gather(*map(live, names))


async def _attend(site):
    caller = Caller(partial(Connection, lambda: runner_role.gateway_link.open_link()))
    description = NodeDescription(site.address, VERSION, _CAPACITY, tuple(LABELS.items()))

    async def follow(node_assignment):
        runner_role.gateway_link.follow(node_assignment)

    heartbeater = Heartbeat(caller, description, follow, lambda at: runner_role.gateway_link.give_up(at))
    runner_role = RunnerRole(site, caller, heartbeater, refuse_requests)
    await race(
        runner_role.run(),
        heartbeater.run(),
        SimulatedRunner(caller, site.node.id, {}, {}, Random(site.node.name), None).run(),
    )
