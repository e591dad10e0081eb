"""An alert is retried until it is delivered or given up, and only from nodes on which its owner may run tasks."""

import pytest
from msgspec.structs import replace

from statemachine import NotFound
from statemachine.kernel import blobs
from statemachine.kernel.transaction import SECOND
from statemachine.model import events
from statemachine.model.alerts import delivery, document, records
from statemachine.model.alerts.rules import Rule
from statemachine.model.cluster import nodes, restore
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.spec import ShippedFile
from statemachine.model.jobs.tasks import TaskState
from statemachine.model.resources import Resources
from statemachine.replica.api.runner_reads import RunnerReads
from tests.statemachine.model.alerts.world import HOOK, URL


def codes(world):
    return [event.code for _, event in world.view.find(events.in_order)]


def fail_as_an_operators_job(world):
    world.start(notify=HOOK)
    jobs.store_spec(
        world.transaction(), world.job(), jobs.current_spec(world.view, world.job()).written_by(operator=True)
    )
    world.end("job", TaskState.FAILED)


def test_a_failed_attempt_is_retried_with_the_same_id_and_raises_nothing(world):
    world.fail()
    (alert,) = world.alerts()
    pauses = []
    for _ in range(6):
        world.step_alerts(after=pauses[-1] if pauses else 0)
        world.refuse()
        pauses.append(round((world.alerts()[0].due - world.view.clock) / SECOND))

    assert pauses == [1, 2, 4, 8, 15, 15]
    assert URL not in world.reason("alert_undelivered", alert.id, "could not be reached").message
    assert [each["id"] for each in world.deliver(after=15)] == [alert.id]
    assert (codes(world).count("job_failed"), codes(world).count("alert_delayed")) == (1, 1)
    assert records.total(world.view, "runs_failed") == 1
    assert list(world.states()) == [name for (name, _), _ in world.view.items(jobs.specs)] == ["job"]


def test_an_alert_is_given_up_after_a_day_with_an_event(world):
    world.fail()
    world.step_alerts()
    world.refuse(exit_code=14)

    world.step_alerts(after=86400)

    assert (world.alerts(), world.senders()) == ([], [])
    assert "alert_given_up" in codes(world)
    world.reason("alert_given_up", "redirect")


def test_a_recovery_waits_for_the_failure_before_it(world):
    world.fail()
    world.step_alerts()
    world.refuse()
    world.rerun()
    world.end("job")

    assert world.told() == []
    assert world.told(after=1) == [("job", "failed"), ("job", "recovered")]


def test_an_alert_goes_out_on_a_full_cluster_whose_state_is_over_its_quota(world):
    world.start(notify=HOOK)
    world.start("filler", slots=100, concurrency=100, needs=Resources(100))
    world.state.quota = 1
    world.end("job", TaskState.FAILED)

    assert world.told() == [("job", "failed")]


def test_a_command_keeps_the_files_of_a_job_that_is_removed(world):
    address = world.call(blobs.write, b"#!/bin/sh")
    world.fail(notify=(Rule(command=("./page.sh",)),), files=(ShippedFile("page.sh", (address,)),), env=(("A", "b"),))
    world.remove()
    world.step_alerts()

    (task,) = world.senders()
    sent = jobs.spec_for_runner(world.view, task.job, task.iteration)
    assert (sent.command, sent.env, list(sent.chunks())) == (("./page.sh",), (("A", "b"),), [address])
    assert world.told() == [("job", "failed")]
    assert list(world.view.items(jobs.specs)) == list(world.view.items(records.outcomes)) == []


def test_an_operators_alert_waits_for_a_runner_and_never_goes_from_a_manager(world):
    fail_as_an_operators_job(world)

    assert world.told() == world.told(after=5) == []
    world.reason("alert_undelivered", "no node")

    world.join("r", nodes.RUNNER)
    world.step_alerts(after=5)
    assert [task.node for task in world.senders()] == ["r"]


def test_an_operators_webhook_goes_as_nobody_from_a_manager_that_is_root(world):
    nodes.save(world.transaction(), replace(world.node("a"), user="root"))
    fail_as_an_operators_job(world)
    world.step_alerts()

    (task,) = world.senders()
    sent = jobs.spec_of(world.view, task.job, task.iteration)
    assert (sent.user, sent.operator_role) == ("nobody", "author")


def test_an_owner_has_a_bounded_number_of_attempts_under_way(world, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SENDING", 2)
    for name in "vwxyz":
        world.fail(name)
    world.step_alerts()

    assert len(world.senders()) == 2
    assert sorted(job for job, _ in world.told()) == list("vwxyz")


def test_an_attempt_that_a_restore_stops_is_made_again(world):
    world.fail()
    world.step_alerts()
    (alert,) = world.alerts()

    restore.continue_history(world.transaction(), nodes.Node("a", "a", "a-key"), 0)
    world.register("a")
    world.elect()
    world.step_alerts(after=10)

    assert [each["id"] for each in world.deliver(after=1)] == [alert.id]


@pytest.mark.parametrize("query", [document.compose, document.stderr_source])
def test_a_runner_reads_only_the_alerts_that_it_delivers(world, query):
    world.fail()
    world.step_alerts()
    (task,) = world.senders()
    arguments = query.unpack(query.pack(task.id, *[None] * (query is document.compose)))

    RunnerReads().check(world.view, task.node, query, arguments)
    with pytest.raises(NotFound):
        RunnerReads().check(world.view, "other", query, arguments)
