"""The blocking client of a cluster. Each method is the async client's, run to its end."""

import os
from typing import Self

from statemachine.client.bridge import Blocking, LoopThread, blocking, blocking_iterator
from statemachine.client.caller import DEFAULT_TIMEOUT
from statemachine.client.cluster import AsyncCluster, connect_async
from statemachine.client.jobs import AsyncJobs
from statemachine.client.kv import AsyncKv
from statemachine.client.nodes import AsyncNodes


class Kv(Blocking[AsyncKv]):
    put = blocking(AsyncKv.put)
    get = blocking(AsyncKv.get)
    delete = blocking(AsyncKv.delete)
    list = blocking(AsyncKv.list)


class Jobs(Blocking[AsyncJobs]):
    submit = blocking(AsyncJobs.submit)
    inspect = blocking(AsyncJobs.inspect)
    list = blocking(AsyncJobs.list)
    stop = blocking(AsyncJobs.stop)
    wait = blocking(AsyncJobs.wait)
    tasks = blocking(AsyncJobs.tasks)
    watch = blocking_iterator(AsyncJobs.watch)
    results = blocking_iterator(AsyncJobs.results)
    output = blocking_iterator(AsyncJobs.output)


class Nodes(Blocking[AsyncNodes]):
    list = blocking(AsyncNodes.list)
    inspect = blocking(AsyncNodes.inspect)
    invite = blocking(AsyncNodes.invite)
    remove = blocking(AsyncNodes.remove)


class Cluster(Blocking[AsyncCluster]):
    """Safe to share between threads."""

    status = blocking(AsyncCluster.status)
    check = blocking(AsyncCluster.check)
    transfer_leadership = blocking(AsyncCluster.transfer_leadership)
    save_snapshot = blocking(AsyncCluster.save_snapshot)

    def __init__(self, inner: AsyncCluster) -> None:
        super().__init__(LoopThread(), inner)
        self.kv = Kv(self._thread, inner.kv)
        self.jobs = Jobs(self._thread, inner.jobs)
        self.nodes = Nodes(self._thread, inner.nodes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._thread.closed:
            self._thread.run(self._inner.close)
        self._thread.close()


def connect(data_dir: str | os.PathLike[str] | None = None, *, timeout: float = DEFAULT_TIMEOUT) -> Cluster:
    """A client of the node in `data_dir`. It dials on first use.

    A request waits through an election, for at most `timeout` seconds.
    """
    return Cluster(connect_async(data_dir, timeout=timeout))
