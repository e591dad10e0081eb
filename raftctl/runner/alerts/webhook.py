"""The program that posts an alert to a webhook. It runs as a task, and imports only the standard library.

It follows no redirect, uses no proxy, and verifies TLS against the node's trusted CAs. It never prints the URL or the
answer's body: the one is a secret, and the other could show the job's owner a page that only the node can reach.
"""

import base64
import http.client
import os
import signal
import ssl
import sys
from urllib.parse import unquote, urlsplit

TIMEOUT = 10
BAD_URL, UNREACHABLE, UNTRUSTED, TIMED_OUT, REDIRECTED, REFUSED, FAILED = range(10, 17)
"""The exit codes, which `statemachine/model/alerts/delivery.py` explains to users."""


def post(url: str, body: bytes, alert_id: str) -> int:
    """Send the request, and return the status of the answer without reading its body."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError
    headers = {"Content-Type": "application/json", "User-Agent": "raftctl", "Idempotency-Key": alert_id}
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    if parts.scheme == "https":
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(
            parts.hostname, parts.port or 443, context=ssl.create_default_context()
        )
    else:
        connection = http.client.HTTPConnection(parts.hostname, parts.port or 80)
    connection.request("POST", (parts.path or "/") + f"?{parts.query}" * bool(parts.query), body, headers)
    return connection.getresponse().status


def fail(code: int, message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(code)


def main() -> None:
    signal.signal(signal.SIGALRM, lambda *_: fail(TIMED_OUT, f"the webhook did not answer in {TIMEOUT} seconds"))
    signal.alarm(TIMEOUT)
    try:
        url = os.environ["RAFTCTL_WEBHOOK"].strip()
        status = post(url, os.environb[b"RAFTCTL_ALERT"], os.environ["RAFTCTL_ALERT_ID"])
    except ssl.SSLCertVerificationError as error:
        fail(UNTRUSTED, f"the webhook's certificate is not trusted: X.509 error {error.verify_code}")
    except (ValueError, http.client.InvalidURL):
        fail(BAD_URL, "the webhook's URL is not a valid http or https URL")
    except (OSError, http.client.HTTPException) as error:
        fail(UNREACHABLE, f"the webhook could not be reached: {type(error).__name__}")
    else:
        if status // 100 != 2:
            fail({3: REDIRECTED, 4: REFUSED}.get(status // 100, FAILED), f"the webhook answered with HTTP {status}")


if __name__ == "__main__":
    main()
