"""What `job ls`, `job why` and `job logs` say about a service that is in trouble."""

import pytest

from tests.system.harness import eventually
from tests.system.services.rigs import apply, running

pytestmark = pytest.mark.thorough


def service(script, **fields):
    return {"name": "web", "kind": "service", "command": script, **fields}


def test_a_service_that_keeps_crashing_is_listed_as_a_crash_loop_with_no_task_running(cluster):
    [manager] = cluster.form(1).nodes
    apply(manager, service("echo no database >&2; exit 3"))

    listed = eventually(lambda: next((job for job in manager.json("job", "ls") if job.get("crash_loop")), None))

    assert listed["failed"] == 1 and listed["restarts"] >= 3
    # Each new attempt runs for a moment, in which the service is truly running.
    eventually(lambda: "crash-loop" in manager.run("job", "ls").stdout)
    eventually(lambda: manager.json("job", "ls")[0]["state"] == "pending")
    eventually(lambda: "no task running" in manager.run("job", "why", "web").stdout)
    eventually(lambda: manager.json("job", "why", "web")["state"] == "pending")
    eventually(lambda: "no database" in manager.run("job", "logs", "--stderr", "web").stdout)


def test_after_a_rollback_the_logs_are_those_of_the_live_replicas(cluster):
    [manager] = cluster.form(1).nodes
    good = service('echo "good $RAFTCTL_SLOT"; exec sleep 600', replicas=2, health={"command": "true"})
    apply(manager, good, "--wait")
    bad = good | {"command": "echo bad; exit 1", "health": {"command": "false"}, "update": {"timeout": "2s"}}
    assert "rolled back" in apply(manager, bad, "--wait", code=1).stderr
    eventually(lambda: len(running(manager)) == 2)

    assert manager.run("job", "logs", "web").stdout == "good 0\ngood 1\n"
    with manager.spawn("job", "logs", "--follow", "web") as follower:
        first = {follower.stdout.readline(), follower.stdout.readline()}
        follower.terminate()
    assert first == {"good 0\n", "good 1\n"}
    [listed] = manager.json("job", "ls")
    assert (listed["state"], listed["crash_loop"], listed["failed"]) == ("running", False, 0)
