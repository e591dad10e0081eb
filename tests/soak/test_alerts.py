"""An alert outlasts a long outage of its webhook."""

from tests.system.jobs.webhooks import outage_across_an_election


def test_a_webhook_that_is_down_for_a_minute_across_a_leader_kill_gets_its_alert(cluster):
    outage_across_an_election(cluster, seconds=60)
