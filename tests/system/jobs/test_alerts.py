"""Alerts from real daemons, to a webhook on loopback and to a command."""

import json

import pytest

import statemachine as sm
from tests.system.harness import eventually
from tests.system.jobs.webhooks import Webhook, outage_across_an_election

PIPELINE = """
- name: {name}
  command: "true"
  notify: [{{on: [failed], webhook: {{secret: {name}-url}}}}, {{on: [failed, recovered], command: ./page.sh}}]
  env: {{PAGES: {pages}}}
- name: {name}-load
  after: [{name}]
  completions: 3
  secrets: {{KEY: {name}-key}}
  command: test $RAFTCTL_SLOT != 1 -o -e {fixed} || (echo "bad key $KEY <!channel>" >&2; exit 3)
"""


@pytest.mark.thorough
def test_a_pipelines_failure_and_recovery_reach_a_webhook_and_a_command(shared, node, client, name, tmp_path):
    pages, fixed, path = tmp_path / "pages", tmp_path / "fixed", tmp_path / "jobs.yaml"
    path.write_text(PIPELINE.format(name=name, pages=pages, fixed=fixed))
    (tmp_path / "page.sh").write_text('#!/bin/sh\nprintf "%s\\n" "$RAFTCTL_ALERT" >> "$PAGES"\n')
    (tmp_path / "page.sh").chmod(0o755)
    pages.touch()

    def paged():
        return [json.loads(line)["raftctl"]["event"] for line in pages.read_text().splitlines()]

    with Webhook().open() as hook:
        client.secrets.put(f"{name}-url", hook.url + "\n")
        client.secrets.put(f"{name}-key", "swordfish")
        node.run("apply", "-f", path, "--wait", code=1)
        eventually(lambda: hook.requests and paged())
        fixed.touch()
        node.run("job", "rerun", f"{name}-load")
        eventually(lambda: paged() == ["failed", "recovered"])

    (sent,) = hook.documents()
    facts = sent["raftctl"]
    assert (facts["job"], facts["stage"], [each["slot"] for each in facts["failed_slots"]]) == (
        name,
        f"{name}-load",
        [1],
    )
    assert facts["stderr"] == "bad key [secret] <!channel>"
    assert "bad key [secret] &lt;!channel&gt;" in sent["text"]
    assert hook.requests[0][0] == "/hooks/hidden-token"


@pytest.mark.thorough
def test_a_redirect_is_reported_and_the_url_is_shown_nowhere(shared, node, client, job_file, name):
    with Webhook(status=307).open() as hook:
        path = job_file({"name": name, "command": "false", "notify": [{"webhook": hook.url}]})
        said = [node.run("plan", "-f", path), node.run("apply", "-f", path, "--wait", code=1)]
        eventually(lambda: any("redirect" in reason for reason in client.jobs.why(name).reasons))
        shown = ("job", "inspect", name), ("job", "why", name), ("job", "ls"), ("events",), ("status",)
        said += (node.run("--format", "json", *command, code=None) for command in shown)
        hook.status = 204
        eventually(lambda: "alert_delivered" in [each.code for each in client.events(subject=name)])

    assert {path for path, _, _ in hook.requests} == {"/hooks/hidden-token"}
    texts = [*(done.stdout + done.stderr for done in said), *(each.log() for each in shared.nodes)]
    assert [text for text in texts if "hidden-token" in text] == []


@pytest.mark.thorough
def test_events_are_filtered_and_have_codes(node, client, name):
    client.jobs.submit(sm.Job(name=name, command="false"))
    eventually(lambda: "job_failed" in [each.code for each in client.events(subject=name)])

    found = node.json("events", "--subject", name, "--kind", "job", "--since", "1h")

    assert [each["code"] for each in found] == ["iteration_began", "job_failed"]
    assert found[0]["user"]
    assert node.json("events", "--subject", name, "--since", found[1]["time"][:19] + "Z")[-1] == found[1]
    assert node.json("events", "--since", "2999-01-01") == []
    node.run("events", "--since", "yesterday", code=2)
    with pytest.raises(sm.Invalid, match="kinds are"):
        list(client.events(kind="jobs"))


@pytest.mark.thorough
def test_a_webhook_that_is_down_across_a_leader_kill_gets_its_alert(cluster):
    outage_across_an_election(cluster, seconds=0)


@pytest.mark.thorough
def test_a_webhook_is_verified_against_the_cas_that_its_nodes_daemon_was_given(cluster, tmp_path):
    with Webhook() as hook:
        cluster.env["SSL_CERT_FILE"] = str(hook.use_tls(tmp_path))
        with cluster.form(1).leader().connect() as client:
            client.jobs.submit(sm.Job(name="nightly", command="false", notify=[{"webhook": hook.open().url}]))
            eventually(lambda: hook.requests or client.jobs.inspect("nightly").undelivered_alerts)

    assert [each["raftctl"]["job"] for each in hook.documents()] == ["nightly"]
