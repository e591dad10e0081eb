"""A pipeline of a thousand jobs, each after a whole stage of 64, disturbs neither the managers nor other clients."""

import pytest

import statemachine as sm
from tests.statemachine.model.worst_cases.base import stages
from tests.system.harness import TIMEOUT, eventually


def use_large_pipeline(client):
    """Do all that a user does with it. It yields the name of each step when that is done."""
    first = sm.Job(name="first", command=["false"])
    rest = [sm.Job(name=each.name, command=["true"], after=list(each.after)) for each in stages()[1:]]
    last = rest[-1].name

    assert {change.action for change in client.jobs.plan([first, *rest])} == {"create"}
    yield "plan"
    assert [change.iteration for change in client.jobs.apply([first, *rest])] == [1] * 1000
    assert client.jobs.wait(last, TIMEOUT).state == "failed"
    yield "apply, and the first job fails"

    client.jobs.apply(sm.Job(name="first", command=["sleep", "600"], schedule="@yearly"))
    assert [job.state for job in client.jobs.list()] == ["failed"] * 1000  # The change waits for the next run.
    client.jobs.rerun("first")
    assert client.jobs.why(last).state == "pending"
    with pytest.raises(sm.Timeout):
        client.jobs.wait(last, 0.2)
    yield "a change, ls, rerun and why"

    client.secrets.put("unused", "")
    client.secrets.remove("unused")
    assert client.jobs.submit(sm.Job(name="extra", command=["true"], after=[last])).state == "pending"
    yield "secret rm, and one more job"

    client.jobs.stop("first")
    assert client.jobs.inspect(last).state == "failed"
    client.jobs.remove("extra")
    yield "stop and rm"

    client.jobs.apply(sm.Job(name="first", command=["false"], schedule="*/5 * * * * *"))
    begun = client.jobs.rerun("first").iteration  # This resumes the stopped schedule.
    eventually(lambda: client.jobs.inspect("first").iteration > begun)
    client.jobs.stop("first")
    assert client.jobs.wait(last, TIMEOUT).state == "failed"
    yield "two scheduled runs"


@pytest.mark.thorough
def test_a_pipeline_of_a_thousand_jobs_causes_no_election_and_costs_no_lock(cluster):
    first, second, _ = cluster.form(3).nodes
    with first.connect() as client, second.connect() as bystander:
        term = client.status().term

        with bystander.lock("bystander", ttl=5):
            list(use_large_pipeline(client))

        assert client.status().term == term
        assert client.check().consistent
