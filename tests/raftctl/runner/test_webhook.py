"""The program that posts to a webhook verifies TLS, gives up in time, and never prints the URL."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from raftctl.runner.alerts import webhook
from statemachine.model.alerts.delivery import WEBHOOK_ERRORS
from tests.system.jobs.webhooks import Webhook

pytestmark = pytest.mark.thorough


def post(url, timeout=webhook.TIMEOUT):
    """Run the program, and return what users are told of its exit code."""
    program = Path(webhook.__file__).read_text().replace(f"TIMEOUT = {webhook.TIMEOUT}", f"TIMEOUT = {timeout}")
    env = {"RAFTCTL_WEBHOOK": url, "RAFTCTL_ALERT": '{"text": "é"}', "RAFTCTL_ALERT_ID": "0123"}
    done = subprocess.run([sys.executable, "-I", "-S", "-c", program], env=env, capture_output=True, text=True)
    assert "hidden-token" not in done.stdout + done.stderr
    return WEBHOOK_ERRORS[done.returncode] if done.returncode else "delivered"


@pytest.mark.parametrize(("status", "told"), [(204, "delivered"), (302, "redirect"), (429, "4xx"), (503, "5xx")])
def test_only_a_status_of_2xx_is_a_delivery(status, told):
    with Webhook(status).open() as hook:
        assert told in post(hook.url.replace("//", "//ada:p%40ss@") + "?wait=true")

    ((path, headers, _),) = hook.requests
    assert (path, headers["Authorization"]) == ("/hooks/hidden-token?wait=true", "Basic YWRhOnBAc3M=")
    assert hook.documents() == [{"text": "é"}]


def test_a_secret_that_is_no_url_and_a_closed_port_are_told_apart():
    with Webhook() as closed:
        assert "reached" in post(closed.url)
        for url in ("file:///hidden-token", "hidden-token", closed.url + " x", "http://127.0.0.1:hidden-token/"):
            assert "not an http" in post(url)


def test_a_webhook_that_never_answers_is_given_up_in_time():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "in time" in post(f"http://127.0.0.1:{silent.getsockname()[1]}/hidden-token", timeout=1)


def test_an_untrusted_certificate_gets_no_request(tmp_path):
    with Webhook() as hook:
        hook.use_tls(tmp_path)

        assert "certificate" in post(hook.open().url)

    assert hook.requests == []
