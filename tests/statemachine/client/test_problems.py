"""What needs attention, and what does not."""

import pytest
from msgspec.structs import replace

import statemachine as sm
from statemachine.client.api.problems import find_problems

STATUS = sm.Status(sm.LocalNode("a", "a", None, 1, "manager", "ready", ""), "a", 1, 1, 1, True, [])
NODE = sm.NodeInfo("a", "a", None, "manager", "ready", False, True, None, "", {}, 1, 1, 0, 0, 0, None)
JOB = sm.JobInfo("id", "job", "batch", sm.JobState.PENDING, 1, 2, 0, 0, 0, 2, None)


def codes(status=STATUS, nodes=(NODE,) * 3, jobs=()):
    return [(each.severity, each.code) for each in find_problems(status, nodes, jobs)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reason_code": "scheduled"}, []),
        ({"reason_code": "no_node_available", "running": 1}, []),
        ({"reason_code": "no_node_available"}, [("warning", "unplaceable")]),
        ({"state": sm.JobState.STOPPED, "failed": 1}, []),
        ({"failed": 1}, [("warning", "slots_failing")]),
        ({"crash_loop": True, "healthy": 0}, [("critical", "crash_loop")]),
        ({"rollout": sm.Phase.STALLED, "healthy": 1}, [("warning", "service_stalled")]),
        ({"state": sm.JobState.SUCCEEDED, "undelivered_alerts": True}, [("warning", "alert_undelivered")]),
    ],
)
def test_a_job_needs_attention_only_if_it_is_in_trouble(fields, expected):
    assert codes(jobs=[replace(JOB, **fields)]) == expected


def test_tolerance_is_lost_only_if_the_cluster_could_have_more():
    intolerant = replace(STATUS, failure_tolerance=0)
    nodes = NODE, NODE, replace(NODE, state="down")

    assert codes(intolerant, [NODE]) == []
    assert codes(intolerant, nodes) == [("critical", "tolerance_lost"), ("critical", "node_down")]
    assert codes(replace(intolerant, leader=None), []) == [("critical", "no_quorum")]
