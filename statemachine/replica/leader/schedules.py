"""The leader's hook that notices when a schedule is due. Unlike deadlines, schedules go by the wall clock."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from statemachine.client.jobspec import cron
from statemachine.kernel.errors import Invalid
from statemachine.kernel.hooks import AsyncLeadership, read_in_slices
from statemachine.kernel.steps import Steps
from statemachine.kernel.views import View
from statemachine.model.jobs import change_record, records as jobs, schedules
from statemachine.model.jobs.schedules import Due, ScheduleState
from statemachine.replica.consensus.fsm import Store

_RECHECK = 5.0
"""A sleep does not notice that the clock was set."""
_CLEARLY_WRONG = 3600.0
_AFTER_A_CHANGE = 0.25
"""Seconds for the commands that a large change has kept waiting. Without them, a busy schedule could not be stopped."""


async def run_schedules(store: Store, wall_clock: Callable[[], float], leader: AsyncLeadership) -> None:
    view, now = leader.view, math.inf
    while True:
        before, now = now, wall_clock()
        if now < before - _CLEARLY_WRONG:
            await _put_right(leader, now)
        seen = store.index
        name = await read_in_slices(leader, _free_to_run)
        first = _first(view)
        due_at = first[1].due.at if first and first[1].due else None
        if change_record.current(view):
            while change_record.current(view):
                await store.await_change((change_record.changes,), store.index)
            await asyncio.sleep(_AFTER_A_CHANGE)
        elif name:
            await leader.call(schedules.run_queued, name)
        elif first and due_at is None:
            await leader.call(schedules.set_due, *first, _next(first[1], first[1].since))
        elif first and due_at and due_at <= now:
            await leader.call(schedules.fire, *first, _next(first[1], now))
        else:
            timeout = min(_RECHECK, due_at - now + 0.001) if due_at else None
            await _await_news(store, seen, timeout)


async def _put_right(leader: AsyncLeadership, now: float) -> None:
    """A wrong clock may have put a schedule off for years, or an earlier leader may have lacked its time zone."""
    for name, schedule_state in list(leader.view.items(schedules.schedule_states)):
        if schedule_state.since > now + _CLEARLY_WRONG or (schedule_state.due and schedule_state.due.at is None):
            await leader.call(schedules.set_due, name, schedule_state, _next(schedule_state, now))


async def _await_news(store: Store, seen: int, timeout: float | None) -> None:
    """The jobs matter only while a run is queued behind one."""
    tables = (
        (schedules.schedule_states, jobs.jobs)
        if any(store.view.find(schedules.queued))
        else (schedules.schedule_states,)
    )
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await store.await_change(tables, seen)


def _first(view: View) -> tuple[str, ScheduleState] | None:
    return next(view.find(schedules.by_due), None)


def _free_to_run(view: View) -> Steps[str | None]:
    for name, _ in view.find(schedules.queued):
        _, is_busy = yield from schedules.read_pipeline(view, name)
        if not is_busy:
            return name
    return None


def _next(schedule_state: ScheduleState, after: float) -> Due:
    try:
        return cron.next_due(schedule_state.schedule, after)
    except Invalid as error:
        return Due(None, f"the leader cannot follow its schedule: {error}")
