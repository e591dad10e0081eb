from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from statemachine import Invalid
from statemachine.client.jobspec.cron import next_due
from statemachine.model.jobs.spec import Schedule

SKIPPED = [
    ("Europe/Berlin", "2026-03-29", "30 2 * * *"),
    ("Europe/Berlin", "2027-03-28", "0 30 2 * * *"),
    ("Europe/Berlin", "2027-03-28", "45 30 2 * * *"),
    ("America/New_York", "2026-03-08", "0 2 * * *"),
    ("America/Santiago", "2026-09-06", "@daily"),
    ("America/Havana", "2026-03-08", "30 0 * * *"),
    ("Australia/Lord_Howe", "2026-10-04", "15 2 * * *"),
]
REPEATED = [
    ("Europe/Berlin", "2026-10-25", "30 2 * * *"),
    ("Europe/Berlin", "2027-10-31", "0 30 2 * * *"),
    ("America/New_York", "2026-11-01", "0 1 * * *"),
    ("America/Santiago", "2026-04-04", "30 23 * * *"),
    ("America/Havana", "2026-11-01", "@daily"),
    ("Australia/Lord_Howe", "2026-04-05", "45 1 * * *"),
]


@pytest.mark.parametrize(("zone", "day", "cron"), SKIPPED + REPEATED)
def test_a_time_that_a_clock_change_skips_or_repeats_fires_once_that_day(zone, day, cron):
    noon = datetime.fromisoformat(f"{day}T12:00").replace(tzinfo=ZoneInfo(zone))
    before, after = noon - timedelta(days=1), noon + timedelta(days=1)
    assert before.utcoffset() != after.utcoffset()
    moments = range(int(before.timestamp()), int(after.timestamp()), 600)  # A leader may ask at any of them.

    times = {next_due(Schedule(cron, zone), moment) for moment in moments}

    assert len([due for due in times if due.text.startswith(day)]) == 1


@pytest.mark.parametrize(("zone", "day"), [(zone, day) for zone, day, _ in SKIPPED + REPEATED])
def test_a_frequent_schedule_keeps_its_pace_through_a_clock_change(zone, day):
    start = int(datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone)).timestamp()) - 7200
    moments = range(start, start + 30 * 3600, 900)

    assert {next_due(Schedule("*/15 * * * *", zone), moment).at - moment for moment in moments} == {900}


@pytest.mark.parametrize(("after", "due"), [(0, 15), (14.5, 15), (15, 40), (40, 75), (59.9, 75), (60, 75)])
def test_a_sixth_field_gives_the_seconds_of_each_minute(after, due):
    assert next_due(Schedule("15,40 * * * * *"), 3600 + after).at == 3600 + due


@pytest.mark.parametrize("cron", ["", "* * *", "61 * * * *", "0 0 30 2 *", "@reboot", "*/0 * * * *", "1," * 200])
def test_what_is_no_schedule_or_never_comes_is_refused(cron):
    with pytest.raises(Invalid, match="is not a schedule"):
        next_due(Schedule(cron), 0)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "Europe"])
def test_an_unknown_time_zone_is_refused(zone):
    with pytest.raises(Invalid, match="no time zone called"):
        next_due(Schedule("@daily", zone), 0)
