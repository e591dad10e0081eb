"""The async client of a cluster."""

import asyncio
import contextlib
import os
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any, Self

from statemachine import files
from statemachine.client.caller import DEFAULT_TIMEOUT, Caller
from statemachine.client.connection import Connection
from statemachine.client.jobs import AsyncJobs
from statemachine.client.kv import AsyncKv
from statemachine.client.nodes import AsyncNodes
from statemachine.concurrency import off_loop
from statemachine.directory import DataDirectory
from statemachine.kernel.errors import Denied, Invalid, OutcomeUnknown, Unavailable
from statemachine.protocol import requests
from statemachine.protocol.documents import Consistency, NodeInfo, Status
from transports import unix
from transports.link import Link


class AsyncCluster:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self.kv = AsyncKv(caller)
        self.jobs = AsyncJobs(caller)
        self.nodes = AsyncNodes(caller)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._caller.close()

    async def status(self) -> Status:
        """The health of the node that this client talks to. It needs no quorum."""
        return await self._caller.request(requests.GetStatus())

    async def check(self) -> Consistency:
        """Compare the managers' state digests at one log index."""
        return await self._caller.request(requests.Check())

    async def transfer_leadership(self, node: str | None = None) -> str:
        """Move leadership to `node`, or to any other manager. Returns the leader's name once it has moved."""
        former = await self._leader()
        successor = await self._caller.request_change(requests.HandOver(node, former.id if former else None))
        with contextlib.suppress(Unavailable):
            if (leader := await self._leader()) and leader.id == successor:
                return leader.name
        raise OutcomeUnknown("the leader stepped down, but the chosen node has not been elected")

    async def save_snapshot(self, path: str | os.PathLike[str]) -> int:
        """Write a backup of the state as it is now, and return its size. It holds the CA's key: keep it secret."""
        try:
            with files.replacing(Path(path)) as file:
                async with self._caller.cursor(requests.Backup()) as (channel, cursor):
                    while True:
                        async with asyncio.timeout(self._caller.timeout):
                            data = await requests.ask(channel, requests.NextBytes(cursor))
                        if not data:
                            return file.tell()
                        await off_loop(file.write, data)
        except (OutcomeUnknown, TimeoutError):
            raise Unavailable("the node was lost during the backup, so nothing was written") from None
        except OSError as error:
            raise Invalid(f"cannot write {path}: {error.strerror}") from None

    async def _leader(self) -> NodeInfo | None:
        return next((node for node in await self.nodes.list() if node.leader), None)


def connect_async(data_dir: str | os.PathLike[str] | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> AsyncCluster:
    """A client of the node in `data_dir`. Await it, or enter it with `async with`. It dials on first use.

    A request waits through an election, for at most `timeout` seconds.
    """
    return AsyncCluster(local_caller(DataDirectory(data_dir), timeout))


def local_caller(directory: DataDirectory, timeout: float) -> Caller:
    return Caller(Connection(partial(_dial, directory)), timeout)


async def _dial(directory: DataDirectory) -> Link:
    try:
        return await unix.dial(directory.socket)
    except PermissionError:
        raise Denied(f"only the user who owns {directory.path} may use that node") from None
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        directory.check_not_banned()
        raise Unavailable(f"no node is running in {directory.path}") from None
