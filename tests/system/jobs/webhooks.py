"""A webhook on loopback, and the trial in which it is down across the death of the leader."""

import contextlib
import http.server
import json
import ssl
import threading
import time

import statemachine as sm
from tests.system.harness import eventually
from transports import certificates


class Webhook(http.server.ThreadingHTTPServer):
    """Keeps its port, but refuses connections until `open` is called. It answers with `status`."""

    def __init__(self, status=200):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.status, self.requests, self._stack = status, [], contextlib.ExitStack()
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/hidden-token"

    def use_tls(self, folder):
        """Serve HTTPS with the certificate of a new CA, and return the path of that CA's own."""
        authority, key = certificates.Authority.create("webhook"), certificates.new_key()
        (folder / "ca.pem").write_bytes(authority.certificate)
        issued = authority.issue(certificates.public_key(key), "webhook", "server", ["127.0.0.1"])
        (folder / "both.pem").write_bytes(key + issued)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "both.pem")
        self.socket, self.url = context.wrap_socket(self.socket, server_side=True), self.url.replace("http:", "https:")
        return folder / "ca.pem"

    def open(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self._stack.callback(self.shutdown)
        return self

    def server_close(self):
        self._stack.close()
        super().server_close()

    def documents(self):
        return [json.loads(body) for _, _, body in self.requests]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


def outage_across_an_election(cluster, seconds):
    """Fail a job on the leader while its webhook is down for this long, kill the leader, and require the alert."""
    leader = cluster.form(3, node_ttl="3s").leader()
    survivor = cluster.followers()[0]
    with Webhook() as hook, survivor.connect() as client:
        ends_at = time.monotonic() + seconds
        job = sm.Job(
            name="nightly", command="exit 3", constraints={"node": leader.name}, notify=[{"webhook": hook.url}]
        )
        client.jobs.submit(job)
        eventually(lambda: "alert_undelivered" in [each.code for each in client.jobs.why("nightly").details])
        assert "nightly" in leader.check("alerts").detail

        leader.kill()
        cluster.leader()
        time.sleep(max(0, ends_at - time.monotonic()))  # The outage's length is what the trial is about.
        hook.open()

        eventually(lambda: "alert_delivered" in [each.code for each in client.events(subject="nightly")])
        (alert_id,) = {each["raftctl"]["id"] for each in hook.documents()}
        facts = hook.documents()[0]["raftctl"]
        assert (facts["job"], facts["event"], facts["stderr"]) == ("nightly", "failed", None)
        assert hook.requests[0][1]["Idempotency-Key"] == alert_id
