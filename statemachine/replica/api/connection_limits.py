"""How a node shares out its file descriptors, so that clients and tasks cannot take those that it needs itself.

Each use has a share of the process's limit:

    1/4   clients
    1/4   clients' renewals, so that every client that was admitted can keep its locks
    1/8   runners, which may also take what clients leave unused
    1/4   tasks, at two each
    1/16  connections that have not been admitted yet (see `transports.listening`)
    1/16  the node's own files, its links to other managers, and a few connections for operators

The limit is read each time, so one that is raised with `prlimit` takes effect at once.
"""

import asyncio
import os
from collections import Counter

from statemachine.kernel.errors import Unavailable
from statemachine.protocol.handshake import CLIENT, OPERATOR, RENEWALS
from statemachine.runtime.logs import logger
from transports.link import Link
from transports.listening import descriptor_limit

RUNNER = "runner"
_OPERATOR_DESCRIPTORS = 8
_WARNING_INTERVAL = 60.0
_HOW_TO_RAISE = (
    "Raise it on that machine with `prlimit --pid {pid} --nofile={more}`. For later starts, set LimitNOFILE= in the "
    "systemd unit, or run `ulimit -n` first."
)


def max_tasks() -> int:
    """Return the number of tasks that a daemon has file descriptors to run at once."""
    return descriptor_limit() // 8


def how_to_raise_limit() -> str:
    """Return advice for an operator on raising this process's limit of file descriptors."""
    return _HOW_TO_RAISE.format(pid=os.getpid(), more=max(65536, 2 * descriptor_limit()))


class ConnectionLimits:
    """Counts a node's connections, and refuses those over its limits. Each takes `cost` file descriptors."""

    def __init__(self, node_name: str, cost: int = 1) -> None:
        self._node_name, self._cost = node_name, cost
        self._used: Counter[str] = Counter()
        self._next_warning = 0.0

    def admit(self, link: Link, purpose: str) -> None:
        """Count a link until it closes. Raises `Unavailable` if there is no room for it."""
        if link.descriptor is None:
            return
        limit = descriptor_limit()
        # The kernel gives out the lowest free number, so a high one shows that the process has few left. That is how
        # an embedded replica notices what its host program has opened.
        for_clients = limit // 4 if link.descriptor < limit * 5 // 8 else 0
        shares = {CLIENT: for_clients, RENEWALS: limit // 4, RUNNER: limit // 8, OPERATOR: _OPERATOR_DESCRIPTORS}
        choices = (purpose, CLIENT) if purpose in shares else (CLIENT,)
        share = next((each for each in choices if self._used[each] + self._cost <= shares[each]), None)
        if share is None:
            raise self._refusal(limit)
        link.is_admitted = True
        self._used[share] += self._cost
        link.closed.add_done_callback(lambda _: self._used.subtract({share: self._cost}))

    def _refusal(self, limit: int) -> Unavailable:
        connections = self._used.total() // self._cost
        if (now := asyncio.get_running_loop().time()) >= self._next_warning:
            self._next_warning = now + _WARNING_INTERVAL
            logger.warning("refusing connections", open=connections, descriptor_limit=limit, hint=how_to_raise_limit())
        return Unavailable(
            f"node {self._node_name} takes no more connections: it has {connections}, and must keep the rest of its "
            f"limit of {limit} file descriptors for other uses.\n{how_to_raise_limit()}"
        )
