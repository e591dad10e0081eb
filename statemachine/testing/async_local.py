"""`AsyncLocalCluster`: a `LocalCluster` for async tests.

The simulation has event loops of its own, whose time is not the test's. So the test holds a proxy of each replica, and
of each lock, watch or other object that a replica gives it. Whatever the test awaits through a proxy becomes a task in
the simulation. The test's task then advances the simulation in short steps, and lets the test's other tasks run in
between, so that their calls are concurrent.
"""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, cast

from statemachine.client.api.base import Api
from statemachine.client.api.sessions import AsyncLost, BaseSession
from statemachine.client.cluster import AsyncCluster
from statemachine.client.recipes.barriers import AsyncBarrier
from statemachine.client.recipes.lock_objects import AsyncLock
from statemachine.client.recipes.queues import AsyncQueue
from statemachine.client.sync import InOwnTask
from statemachine.embedded.blocking import Replica
from statemachine.embedded.replica import AsyncReplica
from statemachine.kernel import App
from statemachine.kernel.public import public_in_testing
from statemachine.testing.local import CALL_TIMEOUT, LocalCluster
from statemachine.testing.simulator.world import Loop

_STEP = 0.01
_CLIENT_OBJECTS = AsyncCluster, Api, AsyncBarrier, AsyncLock, AsyncLost, AsyncQueue, BaseSession
_WATCHING = ("__anext__", "next")
"""The methods that wait for a change. A test often leaves one waiting, which must not make time race ahead."""


@public_in_testing
class AsyncLocalCluster:
    """A `LocalCluster` whose replicas are `AsyncReplica`s. Enter it with `async with`, under asyncio."""

    def __init__(self, app: App | None = None, *, size: int = 3, seed: int = 0) -> None:
        self._local = LocalCluster(app, size=size, seed=seed)
        self._driver = _Driver(self._local._cluster.clients)
        self._blocking = {cast(AsyncReplica, _Proxy(self._driver, each._inner)): each for each in self._local.replicas}
        self.replicas: list[AsyncReplica] = list(self._blocking)
        """One `AsyncReplica` for each node. A replica stays usable across crashes and restarts of its node."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._local.__exit__(kind)

    @property
    def leader(self) -> AsyncReplica:
        """The leader. Reading this advances time until there is a leader that can reach a majority."""
        return self._twin(self._local.leader)

    @property
    def followers(self) -> list[AsyncReplica]:
        """Every replica except the leader."""
        return [self._twin(replica) for replica in self._local.followers]

    async def advance(self, seconds: float) -> None:
        """Let `seconds` of simulated time pass, while the test's other tasks run."""
        await self._driver.complete(asyncio.sleep(seconds), seconds + CALL_TIMEOUT)

    def partition(self, *replicas: AsyncReplica) -> None:
        """Cut the network between the given replicas and the others. The test's calls still reach every replica."""
        self._local.partition(*(self._blocking[replica] for replica in replicas))

    def heal(self) -> None:
        """End all partitions."""
        self._local.heal()

    async def crash(self, replica: AsyncReplica) -> None:
        """Cut a replica's power, so that it loses its memory and everything that it had not synced to disk."""
        self._local.crash(self._blocking[replica])

    async def restart(self, replica: AsyncReplica, app: App | None = None) -> None:
        """Restart a replica, crashing it first if it is running. Pass `app` to upgrade it to another version."""
        self._local.restart(self._blocking[replica], app)

    async def upgrade(self, app: App, work: Callable[[AsyncReplica], Awaitable[object]] | None = None) -> None:
        """Upgrade to another version of the app as in production, one replica at a time, and check the result.

        `work` is awaited with each replica just after its upgrade. See `LocalCluster.upgrade`.
        """
        for replica in self._local._upgrade_each(app):
            await (work(self._twin(replica)) if work else asyncio.sleep(0))

    async def check(self) -> None:
        """Check determinism by replaying the log under other hash seeds. Leaving the block calls this too."""
        self._local.check()

    def _twin(self, replica: Replica) -> AsyncReplica:
        return self.replicas[self._local.replicas.index(replica)]


class _Driver:
    """Runs awaitables on the simulation's client loop, for tasks of a real event loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    async def complete(self, work: Awaitable[Any], timeout: float | None = CALL_TIMEOUT) -> Any:
        """Advance the simulation until `work` is done. With no `timeout`, advance it no faster than real time."""

        async def run() -> Any:
            return await work

        if isinstance(asyncio.get_running_loop(), Loop):
            return await work  # A hook is calling, from within the simulation.
        task, world = self.loop.create_task(run()), self.loop.world
        start = world.now
        try:
            while not task.done():
                await asyncio.sleep(_STEP if timeout is None and world.now > start else 0)
                if timeout is not None and world.now > start + timeout:
                    raise TimeoutError(f"not done after {timeout} simulated seconds")
                if not task.done():
                    world.run(_STEP, task.done)
        except BaseException:
            if not self.loop.is_dead:
                self.loop.call_soon(task.cancel)  # After its first step, so that `work` is cancelled and not dropped.
                world.run(CALL_TIMEOUT, task.done)
            raise
        return task.result()

    def for_test(self, value: Any, *, is_watching: bool = False) -> Any:
        """Return what the test may hold in place of a value that belongs to the simulation."""
        if inspect.iscoroutine(value):
            return self._result(value, None if is_watching else CALL_TIMEOUT)
        if isinstance(value, (*_CLIENT_OBJECTS, AbstractAsyncContextManager)) or hasattr(value, "__anext__"):
            return _Proxy(self, value)
        return value

    async def _result(self, work: Coroutine[Any, Any, Any], timeout: float | None) -> Any:
        return self.for_test(await self.complete(work, timeout))


class _Proxy:
    """Stands for an object of the async client, whose methods must run in the simulation."""

    def __init__(self, driver: _Driver, target: Any) -> None:
        self.__driver, self.__target = driver, target
        self.__blocks: list[tuple[object, InOwnTask[Any]]] = []

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__target)

    def __repr__(self) -> str:
        return repr(self.__target)

    def __getattr__(self, name: str) -> Any:
        found, driver = getattr(self.__target, name), self.__driver
        if name.startswith("_"):
            return found
        if not inspect.isroutine(found):
            return driver.for_test(found)

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:
            args = tuple(each.__target if type(each) is _Proxy else each for each in args)
            kwargs = {key: each.__target if type(each) is _Proxy else each for key, each in kwargs.items()}
            return driver.for_test(_awaiting(found(*args, **kwargs)), is_watching=name in _WATCHING)

        return method

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Any:
        return self.__driver.for_test(_awaiting(self.__target.__anext__()), is_watching=True)

    async def __aenter__(self) -> Any:
        block = InOwnTask(self.__target)
        value = await self.__driver.complete(block.__aenter__())
        self.__blocks.append((asyncio.current_task(), block))
        return self.__driver.for_test(value)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        own = (each for each in reversed(self.__blocks) if each[0] is asyncio.current_task())
        self.__blocks.remove(latest := next(own, self.__blocks[0]))
        await self.__driver.complete(latest[1].__aexit__(kind))

    def __call__(self, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        """Decorate a function, as a lock does."""

        @functools.wraps(function)
        async def within(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        return within


def _awaiting(value: Any) -> Any:
    """Turn the awaitables of an async generator's methods into coroutines, and return anything else as it is."""

    async def wait() -> Any:
        return await value

    return wait() if isinstance(value, Coroutine) and not inspect.iscoroutine(value) else value
