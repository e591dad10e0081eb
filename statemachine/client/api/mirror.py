"""`Mirror`: a local copy of the keys under a prefix, which a background task keeps up to date."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Awaitable, Callable, ItemsView, Iterator, Mapping, ValuesView
from functools import partial

from statemachine.client.api.watch import Load
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.watches import POLL_TIMEOUT, ChangeMultiplexer, Subscription
from statemachine.kernel.errors import Error, FellBehind
from statemachine.kernel.public import public
from statemachine.model.kv import keys
from statemachine.protocol.types import Change
from statemachine.runtime import green
from statemachine.runtime.concurrency import stop
from statemachine.runtime.threads import LoopRunner


@public
class Mirror(Mapping[str, bytes]):
    """A read-only mapping of the keys under a prefix to their values, which follows the cluster's changes.

    Any thread may read it, and no read waits for the cluster. During an outage it keeps its last contents.
    """

    def __init__(self, caller: Caller, prefix: str, load: Load) -> None:
        self.revision = 0
        """The revision that the contents reflect."""
        self._caller, self._prefix, self._load = caller, prefix, load
        self._values: dict[str, bytes] = {}
        self._runner: LoopRunner | None = None
        self._closed = False

    def __getitem__(self, key: str) -> bytes:
        self._check_alive()
        with self._guard:
            return self._values[key]

    def __len__(self) -> int:
        return len(self.copy())

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __repr__(self) -> str:
        return f"<mirror of {len(self._values)} keys at revision {self.revision}>"

    def items(self) -> ItemsView[str, bytes]:
        return self.copy().items()

    def values(self) -> ValuesView[bytes]:
        return self.copy().values()

    def copy(self) -> dict[str, bytes]:
        """Return a dictionary of the keys and values at a single revision."""
        self._check_alive()
        with self._guard:
            return dict(self._values)

    def close(self) -> None:
        """Stop following changes, and keep the current contents readable, even after the client has closed."""
        self._closed = True
        if self._process == os.getpid() and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _start(self) -> None:
        self._follow(self._keep_updated)
        try:
            await self._await_load(None)
        except asyncio.CancelledError:
            await stop(self._task)
            raise

    async def _resume_after_fork(self) -> None:
        """Restart the updates in a forked child. During an outage, the parent's last contents are kept."""
        if self._process != os.getpid():  # Otherwise another thread has restarted it.
            self._follow(partial(retry, self._keep_updated))
        await self._await_load(self._caller.timeout)

    def _follow(self, keep_updated: Callable[[], Awaitable[None]]) -> None:
        self._guard = green.native_lock()
        self._loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = self._caller.spawn(keep_updated)
        self._process = os.getpid()

    async def _await_load(self, timeout: float | None) -> None:
        await asyncio.wait([self._loaded, self._task], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()

    async def _keep_updated(self) -> None:
        """Load the keys, and keep them up to date. Only the first load can fail: later outages are waited out."""
        multiplexer, load = self._caller.shared(ChangeMultiplexer), self._load
        while True:
            async with multiplexer.loading:
                entries, revision = await load()
            self._replace({entry.key: entry.value for entry in entries}, revision)
            del entries
            subscription = Subscription(multiplexer, keys.under(keys.as_bytes(self._prefix)), False, deque())
            with contextlib.suppress(FellBehind), contextlib.closing(subscription):
                subscription.start(revision)
                await self._apply_changes(subscription)
            load = partial(retry, self._load)

    async def _apply_changes(self, subscription: Subscription[Change]) -> None:
        pending: dict[str, bytes | None] = {}
        while subscription.error is None:
            pending.update((change.key, change.value) for change in subscription.changes)
            subscription.changes.clear()
            subscription.ask_for_more()
            if not subscription.is_partial:
                self._update(pending, subscription.position)
                pending = {}
            with contextlib.suppress(TimeoutError):  # The revision also advances while nothing changes.
                async with asyncio.timeout(POLL_TIMEOUT):
                    await subscription.updated.wait()
        raise subscription.error

    def _replace(self, values: dict[str, bytes], revision: int) -> None:
        with self._guard:
            self._values, self.revision = values, revision
        if not self._loaded.done():
            self._loaded.set_result(None)

    def _update(self, changes: dict[str, bytes | None], revision: int) -> None:
        with self._guard:
            for key, value in changes.items():
                if value is None:
                    self._values.pop(key, None)
                else:
                    self._values[key] = value
            self.revision = revision

    def _check_alive(self) -> None:
        """Raise if the updates have stopped for good, so that a mirror never goes stale silently."""
        if self._closed:
            return
        if self._process != os.getpid():
            if self._runner is None:
                raise Error("this mirror was made before a fork. Make another in this process.", code="mirror_forked")
            self._runner.run(self._resume_after_fork)
        if self._task.cancelled():
            raise Error(
                "this mirror no longer follows changes, as its client or its event loop has closed",
                code="client_closed",
            )
        if self._task.done():
            self._task.result()
