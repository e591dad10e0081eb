"""A web service to run, and a client that keeps asking it."""

import contextlib
import http.client
import json
import socket
import sys
import threading
from collections import Counter
from pathlib import Path

from tests.system.harness import eventually

SERVER = Path(__file__).with_name("server.py")


def free_port():
    """Return a port that is free on every address. Each test's nodes bind it on loopback addresses of their own."""
    with socket.create_server(("", 0)) as probe:
        return probe.getsockname()[1]


def host_of(node):
    return node.address.rpartition(":")[0]


def web(version="1", *, name="web", publish=None, **fields):
    return {
        "name": name,
        "kind": "service",
        "command": [sys.executable, "-I", "-S", str(SERVER)],
        "env": {"VERSION": version},
        "ports": {"http": {"publish": publish} if publish else {}},
        "health": {"http": "/healthz", "interval": "200ms"},
    } | fields


def apply(node, job, *options, **expected):
    return node.run("apply", "-f", "-", *options, input=json.dumps(job), **expected)


def running(node, name="web"):
    with node.connect() as client:
        return [task for task in client.jobs.tasks(name) if task.state == "running"]


def get(host, port, path="/"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def answer(host, port):
    with contextlib.suppress(OSError):
        return get(host, port)
    return None


class Traffic:
    """Steady requests to these hosts, each on a new connection, and a count of the answers and the errors."""

    def __init__(self, hosts, port):
        self._targets, self._done = [(host, port) for host in hosts], threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=target) for target in self._targets]
        self._guard, self.answers, self.errors = threading.Lock(), Counter(), []

    def __enter__(self):
        for target in self._targets:
            eventually(lambda target=target: answer(*target))
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _ask(self, host, port):
        while not self._done.wait(0.01):
            try:
                found = get(host, port, "/slow")
            except (OSError, http.client.HTTPException) as error:
                self.errors.append(error)
            else:
                with self._guard:
                    self.answers[found] += 1
