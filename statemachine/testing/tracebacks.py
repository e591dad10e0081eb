"""Gives a `CommandFailed` the exception that caused it, with its traceback, when the replica is in the same process."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.rpc.client import Caller
from statemachine.embedded.replica import AsyncReplica, MemberOwner
from statemachine.kernel import App
from statemachine.kernel.app import wrap_commands
from statemachine.kernel.commands import Command, LongQuery, P, Query, T
from statemachine.kernel.errors import CommandFailed, Rejected, describe_error
from statemachine.kernel.steps import Steps

_MAX_KEPT = 256


class Tracebacks:
    """The latest exceptions from an app's commands and queries, each by the message that its caller is sent."""

    def __init__(self) -> None:
        self._by_message: dict[str, BaseException] = {}

    def recorded(self, app: App) -> App:
        """Return a copy of `app` whose exceptions are kept here."""
        copied = wrap_commands(app, self._wrap)
        copied._queries = {name: self._wrap(query) for name, query in app._queries.items()}
        return copied

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Set the cause of a `CommandFailed` that the block raises."""
        try:
            yield
        except CommandFailed as failed:
            raise failed from self._by_message.get(str(failed))

    def _wrap(self, procedure: Any) -> Any:
        def run(view: Any, arguments: Any) -> Any:
            with self._recording(procedure.name):
                return procedure.run(view, arguments)

        def run_in_steps(view: Any, arguments: Any) -> Steps[Any]:
            with self._recording(procedure.name):
                return (yield from procedure.run_in_steps(view, arguments))

        wrapped = copy.copy(procedure)
        vars(wrapped).update({"run_in_steps": run_in_steps} if isinstance(procedure, LongQuery) else {"run": run})
        return wrapped

    @contextlib.contextmanager
    def _recording(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Rejected, GeneratorExit):
            raise
        except BaseException as error:
            message = describe_error(CommandFailed(f"{name} raised {describe_error(error, repr)}"), str)
            self._by_message.pop(message, None)
            self._by_message[message] = error
            if len(self._by_message) > _MAX_KEPT:
                del self._by_message[next(iter(self._by_message))]
            raise


class ReplicaWithTracebacks(AsyncReplica):
    """A replica whose calls and queries raise `CommandFailed` from the exception that `tracebacks` has recorded."""

    def __init__(self, owner: MemberOwner, caller: Caller, renewer: SessionRenewer, tracebacks: Tracebacks) -> None:
        super().__init__(owner, caller, renewer)
        self._tracebacks = tracebacks

    async def call(self, command: Command[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._tracebacks.restoring():
            return await super().call(command, *args, **kwargs)

    async def query(self, query: Query[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._tracebacks.restoring():
            return await super().query(query, *args, **kwargs)
