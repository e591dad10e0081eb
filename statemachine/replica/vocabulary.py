"""Keeps a command out of the log until every manager has it, so that an app can be upgraded one replica at a time."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from statemachine.kernel.entries import Call
from statemachine.kernel.errors import Conflict, Error
from statemachine.kernel.transaction import Change
from statemachine.model import nodes
from statemachine.replica.store import Store

if TYPE_CHECKING:
    from statemachine.replica.router import Router

_RETRY_PAUSE = 0.1


class Vocabulary:
    def __init__(self, store: Store, node_id: str) -> None:
        self._store, self._node_id = store, node_id
        self._own = nodes.Vocabulary(tuple(sorted(command.signature for command in store.app.commands.values())))
        self._shared: set[str] = set()
        """The commands that every manager was last found to have."""
        self.declared = asyncio.Event()
        store.listen(nodes.vocabularies, self._forget)

    def check(self, call: Call) -> None:
        """Refuse a call that some replica could not apply."""
        command = self._store.app.commands.get(call.command)
        if command is None:
            raise self._refusal(self._node_id, call.command[:200])
        if call.command not in self._shared:
            for node_id, vocabulary in self._store.view.items(nodes.vocabularies):
                if command.signature not in vocabulary.commands:
                    raise self._refusal(node_id, command.signature)
            self._shared.add(call.command)
        command.unpack(call.arguments)

    async def declare(self, router: "Router") -> None:
        """Tell the cluster what this node's code has, unless it knows."""
        while not self.declared.is_set():
            with contextlib.suppress(Error):
                await router.barrier()
                if self._store.view.get(nodes.vocabularies, self._node_id) != self._own:
                    await router.call_once(nodes.declare, self._node_id, self._own)
                self.declared.set()
                return
            await asyncio.sleep(_RETRY_PAUSE)

    def _refusal(self, node_id: str, command: str) -> Conflict:
        name = nodes.name_of(self._store.view, node_id)
        return Conflict(f"the manager {name} does not have the command {command}.\nUpgrade every manager first.")

    def _forget(self, _: Change | None) -> None:
        self._shared.clear()
