"""The leader's hook that notices when a schedule is due. Unlike deadlines, schedules go by the wall clock."""

import asyncio
import contextlib
import math
from typing import Any

from statemachine.client.jobspec import cron
from statemachine.kernel.app import App
from statemachine.kernel.errors import Invalid
from statemachine.kernel.hooks import AsyncLeadership, read_in_slices
from statemachine.kernel.steps import Steps
from statemachine.kernel.tables import Table
from statemachine.kernel.views import View
from statemachine.model.jobs import change_record, records as jobs, schedules
from statemachine.model.jobs.schedules import Due, ScheduleState

_RECHECK = 5.0
"""A sleep does not notice that the clock was set."""
_CLEARLY_WRONG = 3600.0
_AFTER_A_CHANGE = 0.25
"""Seconds for the commands that a large change has kept waiting. Without them, a busy schedule could not be stopped."""

app = App("raftctl.cron")


@app.while_leader
async def run_schedules(leader: AsyncLeadership) -> None:
    view, now = leader.view, math.inf
    while True:
        before, now = now, leader.now
        if now < before - _CLEARLY_WRONG:
            await _put_right(leader, now)
        changes = leader.changes(*_tables_to_watch(view))
        await anext(changes)  # A change from here on ends the wait below.
        name = await read_in_slices(leader, _free_to_run)
        first = _first(view)
        due_at = first[1].due.at if first and first[1].due else None
        if change_record.current(view):
            async for _ in leader.changes(change_record.changes):
                if not change_record.current(view):
                    break
            await asyncio.sleep(_AFTER_A_CHANGE)
        elif name:
            await leader.call(schedules.run_queued, name)
        elif first and due_at is None:
            await leader.call(schedules.set_due, *first, _next(first[1], first[1].since))
        elif first and due_at and due_at <= now:
            await leader.call(schedules.fire, *first, _next(first[1], now))
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_RECHECK, due_at - now + 0.001) if due_at else None):
                    await anext(changes)


async def _put_right(leader: AsyncLeadership, now: float) -> None:
    """A wrong clock may have put a schedule off for years, or an earlier leader may have lacked its time zone."""
    for name, schedule_state in list(leader.view.items(schedules.schedule_states)):
        if schedule_state.since > now + _CLEARLY_WRONG or (schedule_state.due and schedule_state.due.at is None):
            await leader.call(schedules.set_due, name, schedule_state, _next(schedule_state, now))


def _tables_to_watch(view: View) -> list[Table[str, Any]]:
    """Return the tables whose changes can make a run due. Jobs matter only while a run is queued behind one."""
    return [schedules.schedule_states, jobs.jobs] if any(view.find(schedules.queued)) else [schedules.schedule_states]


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
