"""Keeps a command out of the log until every manager has it, so that an app can be upgraded one replica at a time.

Each manager declares the names and signatures of its commands in the replicated state. The leader checks every call
against those declarations before it logs the call.
"""

import asyncio
import contextlib
from typing import Any

from statemachine.kernel.batch import Call
from statemachine.kernel.commands import Command
from statemachine.kernel.errors import Conflict, Error, Unavailable
from statemachine.kernel.roles import BUILT_IN_PREFIX
from statemachine.model.apps import migrations
from statemachine.model.cluster import nodes, upgrades
from statemachine.replica.consensus.fsm import Store
from statemachine.replica.consensus.router import Router

_RETRY_PAUSE = 0.1


class VersionGate:
    """Declares this manager's commands to the cluster and, on the leader, checks calls against all declarations."""

    def __init__(self, store: Store, node_id: str) -> None:
        self._store, self._node_id = store, node_id
        self._own = nodes.CommandSet(
            tuple((name, command.signature) for name, command in sorted(store.app.commands.items()))
        )
        self._own_tables = migrations.own_tables(store.view)
        self._supported_by_all: set[str] = set()
        """A cache of the commands that every manager has declared with the same signature as this one."""
        self.declared = asyncio.Event()
        store.feed.subscribe(lambda _: self._supported_by_all.clear(), nodes.command_sets)

    def check(self, call: Call) -> tuple[Command[..., Any], object]:
        """Raise if some manager could not apply this call, and otherwise return its decoded arguments."""
        command = self._store.app.commands.get(call.command)
        if command is None:
            raise self._refusal(self._node_id, f"does not have the command {call.command[:200]}")
        arguments = command.unpack_for_log(call.arguments)
        if call.command in self._supported_by_all:
            return command, arguments
        if not call.command.startswith(BUILT_IN_PREFIX) and self._must_declare_first():
            raise Unavailable("the leader has yet to record the versions of its app's tables")
        declared = self._store.view.items(nodes.command_sets)
        signatures = {node_id: dict(command_set.commands).get(call.command) for node_id, command_set in declared}
        for node_id, signature in signatures.items():
            if signature is None:
                raise self._refusal(node_id, f"does not have the command {call.command}")
            if not signature.agrees_with(command.signature, call.arguments):
                raise self._refusal(node_id, f"has other parameters or fields for {call.command} than the leader")
        if all(signature == command.signature for signature in signatures.values()):
            self._supported_by_all.add(call.command)
        return command, arguments

    async def declare(self, router: Router) -> None:
        """Record this node's tables and then its commands in the replicated state, retrying until that works.

        A manager of release 0.1 cannot apply a declaration of tables. They are then declared once the last has gone.
        """
        while not (self.declared.is_set() and self._has_declared_tables()):
            with contextlib.suppress(Error):
                await router.barrier()
                if not self._has_declared_tables() and upgrades.is_done(self._store.view):
                    await router.call(migrations.declare, self._node_id, self._own_tables)
                if self._store.view.get(nodes.command_sets, self._node_id) != self._own:
                    await router.call(nodes.declare, self._node_id, self._own)
                self.declared.set()
                await self._store.feed.applied.until(lambda: upgrades.is_done(self._store.view))
                if self._has_declared_tables():
                    return
            await asyncio.sleep(_RETRY_PAUSE)

    def _has_declared_tables(self) -> bool:
        declared = self._store.view.get(migrations.table_sets, self._node_id)
        return (declared or migrations.TableSet()) == self._own_tables

    def _must_declare_first(self) -> bool:
        """Return whether an app's command would be logged before the state records the fields of the app's tables.

        Later code could not replay it. Beside a manager of release 0.1 nothing can be recorded, and version 1 must do.
        """
        if self._has_declared_tables():
            return False
        return upgrades.is_done(self._store.view) or any(schema.version > 1 for _, schema in self._own_tables.tables)

    def _refusal(self, node_id: str, why: str) -> Conflict:
        name = nodes.name_of(self._store.view, node_id)
        return Conflict(f"the manager {name} {why}.\nUpgrade every manager first.", code="upgrade_required")
