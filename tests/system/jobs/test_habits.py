"""What people write out of habit from cron and Compose, and the files that they ship."""

from datetime import datetime, timedelta
from itertools import pairwise


def test_plan_and_apply_print_a_schedules_next_three_times_in_its_zone(node, client, job_file, name):
    job = {"name": name, "command": "true", "schedule": "*/15 0 0 1 1 *", "timezone": "Asia/Kolkata"}
    path = job_file(job)

    [planned] = node.json("plan", "-f", path)["jobs"]

    times = [datetime.fromisoformat(text) for text in planned["next_runs"]]
    assert [later - earlier for earlier, later in pairwise(times)] == [timedelta(seconds=15)] * 2
    assert planned["next_runs"][0].endswith("-01-01T00:00:00+05:30")
    for command in ("plan", "apply"):
        assert ", ".join(planned["next_runs"]) in node.run(command, "-f", path).stdout
    assert client.jobs.apply(path)[0].next_runs == times

    client.jobs.stop(name)
    [stopped] = client.jobs.apply(path)
    assert (stopped.schedule_stopped, stopped.next_runs) == (True, [])
    assert f"job rerun {name}" in node.run("apply", "-f", path).stdout
