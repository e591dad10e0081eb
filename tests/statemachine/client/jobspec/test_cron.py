from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from statemachine import Invalid, Job
from statemachine.client.jobspec.compile import pack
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


def stored(cron):
    return pack(Job(name="a", command="true", schedule=cron)).spec.schedule.cron


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("0 9 * * sat-sun", "0 9 * * sat,sun"),
        ("0 9 * * Friday-MONDAY", "0 9 * * fri-sat,sun-mon"),
        ("0 9 * * 3,6-0", "0 9 * * 3,6,0"),
        ("0 9 * * 7-2", "0 9 * * 0-2"),
        ("0 9 * * fri-tue/2", "0 9 * * fri,sun,tue"),
        ("50-10 22-2 28-3 nov-feb *", "50-59,0-10 22-23,0-2 28-31,1-3 nov-dec,jan-feb *"),
        ("0 21-4/2 * * *", "0 21,23,1,3 * * *"),
        ("0 9 ? * 1", "0 9 * * 1"),
        ("0 0 9 1 January ?", "0 0 9 1 Jan *"),
        ("0 0 9 ? * FRI#3", "0 0 9 * * FRI#3"),
    ],
)
def test_other_tools_spellings_are_stored_as_plain_cron(typed, plain):
    assert stored(typed) == plain


@pytest.mark.parametrize(
    "cron", ["0 9 * * 7", "0 9 * * 5-7", "*/5 1-5/2 L JAN Mon-Fri", "0 0 * * 5L", "@midnight", "@annually", "@Daily"]
)
def test_plain_cron_keeps_its_text_so_that_its_job_is_unchanged(cron):
    assert stored(cron) == cron


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("CRON_TZ=Europe/Berlin 30 2 * * *", '`schedule: "30 2 * * *"` and `timezone: Europe/Berlin`'),
        ("TZ=UTC @daily", "`timezone: UTC`"),
        ("@reboot", "`kind: service`"),
        ("@every 5m", "*/5 * * * *"),
        ("0 0 12 ? * 2", "Quartz"),
        ("0 12 * * ? *", "year"),
        ("0 0 12 * * ? 2030", "year"),
        ("30 2 * * * /bin/backup", "command"),
        ("0 0 28-3/2 * *", "day-of-month"),
        ("0 25-2 * * *", "hour"),
        ("0 0 * * sat-xyz", "day-of-week"),
    ],
)
def test_a_spelling_with_no_single_meaning_is_refused_with_advice(typed, named):
    with pytest.raises(Invalid) as raised:
        stored(typed)

    assert named in str(raised.value)
