"""Carries the news of all of a gateway's runners to the leader, in one proposal at a time.

It is all safe to repeat, so it needs no request IDs. Renewals are in no hurry, and wait for one another.
"""

import asyncio

from statemachine.kernel.batch import Call, Outcome, Proposal, failure
from statemachine.kernel.errors import Error, TooLarge, Unavailable
from statemachine.kernel.transaction import SECOND
from statemachine.model.cluster import heartbeats, record as cluster
from statemachine.protocol.requests import cluster as requests
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.proposer import CommandSender
from statemachine.replica.consensus.router import Router
from statemachine.runtime.batch_queue import BatchQueue
from statemachine.runtime.concurrency import Signal, settle

RENEWALS_AT_ONCE = 500
_BATCH_BYTES = 2**20
_BATCH_CALLS = 256
_MAX_WAITING = 16_384
_LONGEST_LINGER = 0.2

_Waiting = tuple[Call, asyncio.Future[Outcome]]


class Batcher(CommandSender):
    def __init__(self, store: Store, router: Router) -> None:
        self._store, self._router = store, router
        self._calls: BatchQueue[_Waiting] = BatchQueue(_BATCH_BYTES, _BATCH_CALLS)
        self._renewals: dict[str, None] = {}
        self._lapsed: asyncio.Future[tuple[str, ...]] = asyncio.get_running_loop().create_future()
        self._arrived, self._renewing = Signal(), Signal()

    async def send(self, call: Call) -> Outcome:
        if len(call.arguments) > _BATCH_BYTES:
            raise TooLarge("a runner's request is over the limit of 1 MiB")
        if len(self._calls) >= _MAX_WAITING:
            raise Unavailable("the gateway is overloaded")
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._calls.put((call, outcome), len(call.arguments))
        self._arrived.fire()
        return await outcome

    async def renew(self, node_id: str) -> bool:
        """Returns whether the node's session was still there."""
        self._renewals[node_id] = None
        self._renewing.fire()
        return node_id not in await asyncio.shield(self._lapsed)

    async def propose_calls(self) -> None:
        while await self._arrived.until(lambda: self._calls):
            batch = self._calls.take()
            try:
                answers = await self._router.ask_leader(requests.Submit(Proposal([call for call, _ in batch])))
            except Error as error:
                answers = [failure(error)] * len(batch)
            for (_, outcome), answer in zip(batch, answers, strict=True):
                settle(outcome, answer)

    async def gather_renewals(self) -> None:
        while await self._renewing.until(lambda: self._renewals):
            await asyncio.sleep(min(_LONGEST_LINGER, cluster.get(self._store.view).node_ttl / SECOND / 20))
            node_ids, lapsed = tuple(self._renewals), self._lapsed
            self._renewals, self._lapsed = {}, asyncio.get_running_loop().create_future()
            try:
                found: tuple[str, ...] = ()
                for start in range(0, len(node_ids), RENEWALS_AT_ONCE):
                    found += await self.call(heartbeats.renew, node_ids[start : start + RENEWALS_AT_ONCE])
                settle(lapsed, found)
            except Error as error:
                settle(lapsed, error)
