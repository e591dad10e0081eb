"""Keeps a command out of the log until every manager has it, so that an app can be upgraded one replica at a time."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from statemachine.kernel.batch import Call
from statemachine.kernel.errors import Conflict, Error
from statemachine.kernel.transaction import TableChange
from statemachine.model.cluster import nodes
from statemachine.replica.consensus.fsm import Store

if TYPE_CHECKING:
    from statemachine.replica.consensus.router import Router

_RETRY_PAUSE = 0.1


class VersionGate:
    def __init__(self, store: Store, node_id: str) -> None:
        self._store, self._node_id = store, node_id
        self._own = nodes.CommandSet(
            tuple((name, command.signature) for name, command in sorted(store.app.commands.items()))
        )
        self._shared: set[str] = set()
        """The commands that every manager was last found to have in the same form."""
        self.declared = asyncio.Event()
        store.feed.subscribe(self._forget, nodes.command_sets)

    def check(self, call: Call) -> object:
        """Refuse a call that some replica could not apply. Returns its arguments."""
        command = self._store.app.commands.get(call.command)
        if command is None:
            raise self._refusal(self._node_id, f"does not have the command {call.command[:200]}")
        arguments = command.unpack(call.arguments)
        if call.command in self._shared:
            return arguments
        declared = self._store.view.items(nodes.command_sets)
        forms = {node_id: dict(vocabulary.commands).get(call.command) for node_id, vocabulary in declared}
        for node_id, form in forms.items():
            if form is None:
                raise self._refusal(node_id, f"does not have the command {call.command}")
            if not form.agrees_with(command.signature, call.arguments):
                raise self._refusal(node_id, f"has other parameters or fields for {call.command} than the leader")
        if all(form == command.signature for form in forms.values()):
            self._shared.add(call.command)
        return arguments

    async def declare(self, router: "Router") -> None:
        """Tell the cluster what this node's code has, unless it knows."""
        while not self.declared.is_set():
            with contextlib.suppress(Error):
                await router.barrier()
                if self._store.view.get(nodes.command_sets, self._node_id) != self._own:
                    await router.call(nodes.declare, self._node_id, self._own)
                self.declared.set()
                return
            await asyncio.sleep(_RETRY_PAUSE)

    def _refusal(self, node_id: str, why: str) -> Conflict:
        name = nodes.name_of(self._store.view, node_id)
        return Conflict(f"the manager {name} {why}.\nUpgrade every manager first.")

    def _forget(self, _: TableChange | None) -> None:
        self._shared.clear()
