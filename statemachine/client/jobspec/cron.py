"""When a cron schedule is next due. A time that daylight saving skips or repeats is due exactly once that day."""

import datetime
import zoneinfo
from collections.abc import Iterator

from cronsim import CronSim, CronSimError

from statemachine.model.jobs.schedules import Due
from statemachine.model.jobs.spec import BadField, Schedule

_MAX_LENGTH = 256
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def next_due(schedule: Schedule, after: float) -> Due:
    """Return a schedule's first due time after `after`. Raises `BadField` if it is invalid or never due."""
    cron, start = schedule.cron, datetime.datetime.fromtimestamp(after - 60, zone(schedule.timezone))
    try:
        if len(cron) > _MAX_LENGTH:
            raise CronSimError("it is too long")
        # In an hour that daylight saving repeats, CronSim may offer a time of the first pass, which is over.
        due = next(each for each in _times(_SHORTHANDS.get(cron.lower(), cron), start) if each.timestamp() > after)
    except (CronSimError, ValueError, StopIteration) as error:
        raise BadField(
            "schedule",
            f"{cron[:80]!r} is not a schedule: {str(error).lower() or 'it never comes'}.\n"
            'Give the minute, hour, day, month and weekday, such as "30 2 * * *".',
        ) from None
    return Due(due.timestamp(), due.isoformat())


def next_times(schedule: Schedule, after: float, count: int) -> list[datetime.datetime]:
    """Return a schedule's first `count` due times after `after`, each with the UTC offset of its time zone then."""
    found: list[datetime.datetime] = []
    for _ in range(count):
        found.append(datetime.datetime.fromisoformat(next_due(schedule, after).text))
        after = found[-1].timestamp()
    return found


def _times(cron: str, start: datetime.datetime) -> Iterator[datetime.datetime]:
    """Yield the times of a schedule, from the minute after `start` on.

    CronSim handles daylight saving only for five fields, so it picks the minutes and this function adds the seconds.
    """
    seconds = sorted(CronSim(cron, start).seconds)
    for minute in CronSim(" ".join(cron.split()[-5:]), start):
        yield from (minute.replace(second=second) for second in seconds)


def zone(name: str) -> zoneinfo.ZoneInfo:
    """Return the time zone with this name, ignoring letter case. Raises `BadField` if there is none."""
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        for known in zoneinfo.available_timezones():
            if known.lower() == name.lower():
                return zoneinfo.ZoneInfo(known)
    raise BadField("timezone", f"there is no time zone called {name[:80]!r}. Give one such as Europe/Berlin.")
