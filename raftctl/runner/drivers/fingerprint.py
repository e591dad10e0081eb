"""Keeps the cluster told of which optional drivers this node can use."""

from functools import partial

from loguru import logger

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import insist
from statemachine.model.cluster.nodes import Ability
from statemachine.protocol.requests.cluster import ReportAbilities
from statemachine.runtime.concurrency import Signal


class Abilities:
    def __init__(self) -> None:
        self._known: dict[str, Ability] = {}
        self.changed = Signal()

    def __getitem__(self, driver: str) -> Ability:
        return self._known[driver]

    def set(self, ability: Ability) -> None:
        if self._known.get(ability.driver) != ability:
            self._known[ability.driver] = ability
            level = "WARNING" if ability.state == "failing" else "INFO"
            logger.log(level, "a driver changed state", driver=ability.driver, state=ability.state, cause=ability.why)
            self.changed.fire()

    async def keep_told(self, caller: Caller) -> None:
        told: tuple[Ability, ...] = ()

        def has_news() -> bool:
            return tuple(self._known.values()) != told

        while await self.changed.until(has_news):
            await insist(partial(caller.request, ReportAbilities(told := tuple(self._known.values()))))
