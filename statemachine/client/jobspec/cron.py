"""Reads cron schedules, and says when one is next due.

A time that daylight saving skips or repeats is due exactly once that day.
"""

import datetime
import re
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
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_FIELDS = {
    "second": range(60),
    "minute": range(60),
    "hour": range(24),
    "day": range(1, 32),
    "month": range(1, 13),
    "weekday": range(7),
}
"""The values that each field of a schedule goes through before it starts again."""
_NAMES = {"month": _MONTHS.split(), "weekday": _WEEKDAYS.split()}
_RANGE = re.compile(r"([0-9]{1,2}|[A-Za-z]{3})-([0-9]{1,2}|[A-Za-z]{3})(?:/([1-9][0-9]?))?")
_ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(\S*) ?(.*)", re.IGNORECASE)
_FIVE_FIELDS = 'Give the minute, hour, day, month and weekday, such as "30 2 * * *".'
_SIX_FIELDS = f"{_FIVE_FIELDS} A sixth field goes first, and is the second. There is no field for a year or a command."


def normalise(cron: str) -> str:
    """Rewrite the spellings of other tools as plain cron: `?`, ranges that wrap around, and whole names such as Monday.

    The client does this, so that a leader of any release can follow the stored schedule. Plain cron keeps its text.
    Raises `BadField` for a spelling that has no equivalent, or more than one meaning.
    """
    parts = cron.split()
    cron = " ".join(parts)
    if prefixed := _ZONE_PREFIX.fullmatch(cron):
        advice = f'Write `schedule: "{prefixed[2][:80]}"` and `timezone: {prefixed[1][:80]}`.'
        raise _refusal(cron, "the time zone has a field of its own", advice)
    if cron.lower() == "@reboot":
        advice = "To keep a command running, also after a reboot, write `kind: service` and no schedule."
        raise _refusal(cron, "a cluster does not reboot as one machine does", advice)
    if cron.lower().startswith("@every"):
        advice = 'Write "*/5 * * * *" for every 5 minutes, or "0 */2 * * *" for every 2 hours.'
        raise _refusal(cron, "a schedule names times on the clock, and not an interval", advice)
    if len(parts) not in (5, 6) or len(cron) > _MAX_LENGTH:
        return cron
    fields = dict(zip(list(_FIELDS)[-len(parts) :], parts, strict=True))
    if len(parts) == 6 and fields["day"] == "?" and re.search(r"(?<![#/0-9])[0-9]", fields["weekday"]):
        advice = "Write the weekday's name, or write * in place of ? to count from Sunday as 0."
        raise _refusal(cron, "Quartz reads weekday 1 as Sunday, and cron reads it as Monday", advice)
    return " ".join(",".join(_plain(term, field) for term in part.split(",")) for field, part in fields.items())


def _plain(term: str, field: str) -> str:
    """Rewrite one entry of a field's list. An entry that is not valid is left for the parser to refuse."""
    if term == "?" and field in ("day", "weekday"):
        return "*"
    cycle, names = _FIELDS[field], _NAMES.get(field, [])
    term = re.sub("[A-Za-z]+", lambda word: word[0][:3] if word[0].lower() in names else word[0], term)
    if (match := _RANGE.fullmatch(term)) is None:
        return term
    by_name = {name[:3]: value for name, value in zip(names, cycle, strict=False)}
    first, last = (int(end) if end.isdigit() else by_name.get(end.lower(), -1) for end in match.group(1, 2))
    is_sunday_as_7 = field == "weekday" and first == 7
    if first <= last or last not in cycle or not (first in cycle or is_sunday_as_7):
        return term
    before, after = range(first, cycle.stop), range(cycle.start, last + 1)
    if match[3] and field == "day":  # Which days a step reaches would depend on the length of the month.
        return term
    labels = {value: name for name, value in by_name.items() if match[1].isalpha()}
    runs = [[value] for value in [*before, *after][:: int(match[3])]] if match[3] else [[*before], [*after]]
    ends = (dict.fromkeys((run[0], run[-1])) for run in runs if run)
    return ",".join("-".join(labels.get(value, str(value)) for value in pair) for pair in ends)


def _refusal(cron: str, cause: str, advice: str) -> BadField:
    return BadField("schedule", f"{cron[:80]!r} is not a schedule: {cause}.\n{advice}")


def next_due(schedule: Schedule, after: float) -> Due:
    """Return a schedule's first due time after `after`. Raises `BadField` if it is invalid or never due."""
    cron, start = schedule.cron, datetime.datetime.fromtimestamp(after - 60, zone(schedule.timezone))
    try:
        if len(cron) > _MAX_LENGTH:
            raise CronSimError("it is too long")
        # In an hour that daylight saving repeats, CronSim may offer a time of the first pass, which is over.
        due = next(each for each in _times(_SHORTHANDS.get(cron.lower(), cron), start) if each.timestamp() > after)
    except (CronSimError, ValueError, StopIteration) as error:
        advice = _SIX_FIELDS if len(cron.split()) > 5 else _FIVE_FIELDS
        raise _refusal(cron, str(error).lower() or "it never comes", advice) from None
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
