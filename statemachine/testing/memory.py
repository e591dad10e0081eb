"""`in_memory`: one real replica in this process, in real time, with no daemon, file or port."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from random import Random

from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.rpc.client import DEFAULT_TIMEOUT, Caller
from statemachine.client.rpc.connection import Connection, dial_and_greet
from statemachine.client.sync import entered
from statemachine.embedded.blocking import Replica
from statemachine.embedded.replica import AsyncReplica
from statemachine.kernel import SECOND, App, Transaction
from statemachine.kernel.errors import Error, Invalid
from statemachine.model import builtin
from statemachine.model.cluster import nodes, restore
from statemachine.model.cluster.instances import Instance
from statemachine.model.cluster.record import StoredAuthority
from statemachine.node import bootstrap
from statemachine.replica.config import Host, MemberConfig
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import race, stop
from statemachine.runtime.threads import LoopThread
from statemachine.testing.simulator.disk import SimulatedDisk, SimulatedStorage
from statemachine.testing.tracebacks import ReplicaWithTracebacks, Tracebacks
from transports.address import DEFAULT_PORT, Address
from transports.link import Link

_NAME = "memory"
_NODE_TTL = 10 * SECOND


def in_memory(app: App | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> AbstractContextManager[Replica]:
    """Run a cluster of one in this process during a `with` block, and give a client of it, for development.

    Keys, locks, queues, watches and the `app` work as on any cluster, in real time. Threads may share the client. It
    runs no jobs, no other process can reach it, and its state is lost when the block ends.
    """
    return _on_own_thread(in_memory_async(app, timeout=timeout))


def in_memory_async(
    app: App | None = None, *, timeout: float = DEFAULT_TIMEOUT
) -> AbstractAsyncContextManager[AsyncReplica]:
    """Do what `in_memory` does, on the running event loop, during an `async with` block."""
    if not isinstance(app, App | None):
        raise Invalid(f"{app!r} is not an App")
    return _running(app, timeout)


@contextlib.contextmanager
def _on_own_thread(manager: AbstractAsyncContextManager[AsyncReplica]) -> Iterator[Replica]:
    with contextlib.closing(LoopThread()) as thread, entered(thread, manager) as replica:
        yield Replica(thread, replica)


@contextlib.asynccontextmanager
async def _running(app: App | None, timeout: float) -> AsyncIterator[AsyncReplica]:
    node, tracebacks = _Node(), Tracebacks()
    caller = Caller(lambda: Connection(partial(dial_and_greet, node.dial)), timeout)
    await node.start(() if app is None else (tracebacks.recorded(app),))
    async with ReplicaWithTracebacks(node, caller, SessionRenewer(caller, time.monotonic), tracebacks) as replica:
        yield replica


class _Node:
    """Runs the only member of a cluster, on storage in memory."""

    async def start(self, apps: tuple[App, ...]) -> None:
        """Form the cluster, and return once it takes commands."""
        address, storage = Address(_NAME, DEFAULT_PORT), SimulatedStorage(SimulatedDisk())
        store, record = Store(builtin.combined_with(apps)), nodes.Node(_NAME, _NAME, _NAME, address)
        restore.bootstrap(Transaction(store.state, time.time()), record, _NODE_TTL, StoredAuthority(b"", b""))
        await bootstrap.seed(storage, _NAME, store)
        instance = Instance(_NAME, address, in_place=True)
        config = MemberConfig(_NAME, _NAME, _NAME, address, "first", b"", instance=lambda: instance)
        self._member = Member(config, Host(storage, _refuse_dial, _refuse_dial, time.time, Random()), apps)
        await self._member.engine.restore()
        self._task = asyncio.create_task(self._member.run())
        try:
            await race(self._member.version_gate.declared.wait(), asyncio.wait([self._task]))
            self.member()
        except BaseException:
            await self.end()
            raise

    def name(self) -> str:
        return _NAME

    def member(self) -> Member:
        if self._task.done():
            failure = None if self._task.cancelled() else self._task.exception()
            raise failure or Error("the replica is closed", code="replica_closed")
        return self._member

    async def dial(self) -> Link:
        return await self.member().gateway.dial_in_memory()

    async def end(self) -> None:
        await stop(self._task)


async def _refuse_dial(address: Address) -> Link:
    raise ConnectionRefusedError(f"a cluster in memory cannot dial {address}")
