"""Keeps the cluster told of which optional drivers this node can use."""

from functools import partial

from loguru import logger

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.cluster.nodes import DriverStatus
from statemachine.protocol.requests.cluster import ReportDriverStatuses
from statemachine.runtime.concurrency import Signal


class DriverStatuses:
    def __init__(self) -> None:
        self._known: dict[str, DriverStatus] = {}
        self.changed = Signal()

    def __getitem__(self, driver: str) -> DriverStatus:
        return self._known[driver]

    def set(self, driver_status: DriverStatus) -> None:
        if self._known.get(driver_status.driver) != driver_status:
            self._known[driver_status.driver] = driver_status
            level = "WARNING" if driver_status.state == "failing" else "INFO"
            logger.log(
                level,
                "a driver changed state",
                driver=driver_status.driver,
                state=driver_status.state,
                cause=driver_status.why,
            )
            self.changed.fire()

    async def report_changes(self, caller: Caller) -> None:
        told: tuple[DriverStatus, ...] = ()

        def has_updates() -> bool:
            return tuple(self._known.values()) != told

        while await self.changed.until(has_updates):
            await retry(partial(caller.request, ReportDriverStatuses(told := tuple(self._known.values()))))
