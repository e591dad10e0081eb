"""The client's side of changes to jobs that take several commands: starting one, and waiting for it to take effect."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel import errors
from statemachine.kernel.commands import Command, T
from statemachine.kernel.errors import Conflict, Denied, Invalid, NotFound, OutcomeUnknown, TooLarge, Unavailable
from statemachine.model.jobs import dependencies, large_changes

_POLL = 0.05


async def call_or_begin(
    caller: Caller,
    ordinary: Callable[[], Awaitable[T]],
    result_of: Callable[[large_changes.Outcome], Awaitable[T]],
    large: Callable[[], tuple[Command[..., int], str, object]],
) -> T:
    """Send the `ordinary` command and return its result, or, if it is too large, make the change in steps.

    `large` gives the command and arguments that begin the stepwise change. Once that has finished, `result_of` turns
    its outcome into what the ordinary command would have returned.
    """
    if _is_repeating(caller, large):
        change_id = await caller.call(*large())
    else:
        try:
            return await ordinary()
        except TooLarge as refusal:
            try:
                change_id = await caller.without_request_id().call(*large())
            except (Conflict, Denied):  # A manager runs release 0.1, so the refusal was for one of its limits.
                raise refusal from None
    try:
        while (outcome := await caller.read(large_changes.outcome, change_id)) is None:
            await asyncio.sleep(_POLL)
        if outcome.error is None:
            return await result_of(outcome)
    except (Unavailable, NotFound) as error:
        raise OutcomeUnknown(f"the change was begun, and takes effect whole or not at all, but {error}") from None
    raise errors.from_wire(*outcome.error)


def _is_repeating(caller: Caller, large: Callable[[], tuple[Command[..., int], str, object]]) -> bool:
    """Return whether the caller's request ID shows that it is retrying a large change, not the ordinary command."""
    if not isinstance(caller.request_id, str):
        return False
    command, *arguments = large()
    return caller.request_id.endswith(command.fingerprint(command.pack(*arguments)))


async def await_settled(caller: Caller, job: str | None) -> None:
    """Wait, through any outage, until pending changes have reached this job, or all jobs if `job` is None."""
    while await retry(lambda: _is_unsettled(caller, job)):
        await asyncio.sleep(_POLL)


async def await_effects(caller: Caller, job: str | None) -> None:
    """Wait until a committed write has reached the jobs that it affects, or the cluster is unavailable.

    An outage raises nothing here, because the write has succeeded and the next leader finishes the work.
    """
    with contextlib.suppress(Unavailable):
        while await _is_unsettled(caller, job):
            await asyncio.sleep(_POLL)


async def _is_unsettled(caller: Caller, job: str | None) -> bool:
    try:
        return await caller.read(dependencies.is_unsettled, job)
    except (Invalid, Denied):  # The gateway runs release 0.1, under whose rules each change is one command.
        return False


async def remove(caller: Caller, ordinary: Command[[str], Any], kind: str, name: str) -> str | None:
    """Remove a secret or a disk, in steps if the search for jobs that use it is too long for one command.

    Returns the ID of a removed disk's volume, if there is one.
    """

    async def volume_of(outcome: large_changes.Outcome) -> str | None:
        return outcome.volume

    return await call_or_begin(
        caller, lambda: caller.call(ordinary, name), volume_of, lambda: (large_changes.begin_removal, kind, name)
    )
