"""Reports to the cluster which of the optional drivers this node can use."""

from functools import partial

from loguru import logger

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.cluster import heartbeats
from statemachine.model.cluster.nodes import DriverStatus
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.runtime.concurrency import Signal


class DriverStatuses:
    """The current status of each optional driver on this node."""

    def __init__(self) -> None:
        self._known: dict[str, DriverStatus] = {}
        self.changed = Signal()

    def __getitem__(self, driver: str) -> DriverStatus:
        return self._known[driver]

    def set(self, status: DriverStatus) -> None:
        if self._known.get(status.driver) != status:
            self._known[status.driver] = status
            level = "WARNING" if status.state == "failing" else "INFO"
            logger.log(level, "a driver changed state", driver=status.driver, state=status.state, cause=status.why)
            self.changed.fire()

    async def report_changes(self, caller: Caller) -> None:
        """Send the statuses to the cluster whenever one of them changes, until cancelled."""
        reported: tuple[DriverStatus, ...] = ()

        def has_updates() -> bool:
            return tuple(self._known.values()) != reported

        while await self.changed.until(has_updates):
            request = runner_command(heartbeats.report_driver_statuses, (reported := tuple(self._known.values())))
            await retry(partial(caller.request, request))
