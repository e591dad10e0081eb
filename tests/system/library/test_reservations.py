"""The reservation service of the docs, as three instances of two workers each, upgraded twice under load."""

import contextlib
import http.client
import itertools
import json
import random
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import statemachine as sm
from tests.system.harness import TIMEOUT, eventually
from tests.system.library.rigs import ROOT, SECRET, new_peers

EXAMPLE = ROOT / "docs/examples/reservations"
CUSTOMERS = 4


class Instance:
    """One uvicorn with two workers."""

    def __init__(self, cluster, peers, listen):
        self.host, self.data_dir = listen.partition(":")[0], cluster.root / listen.partition(":")[0]
        settings = {"PEERS": ",".join(peers), "SECRET": SECRET, "DATA_DIR": str(self.data_dir), "LISTEN": listen}
        self._env = cluster.env | settings
        with socket.create_server((self.host, 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self, release):
        options = "--workers", "2", "--host", self.host, "--port", str(self.port), "--log-level", "warning"
        options += "--timeout-worker-healthcheck", str(int(TIMEOUT))
        command = sys.executable, "-m", "uvicorn", "service:api", *options
        self.process = subprocess.Popen(command, cwd=release, env=self._env)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(TIMEOUT) == 0

    def ask(self, path, body=None):
        """The status and the body of the answer. The status is 503 if there was none."""
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT)) as link:
            try:
                method = "GET" if body is None else "POST"
                link.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
                response = link.getresponse()
                text = response.read()
            except (OSError, http.client.HTTPException):
                return 503, None
        assert response.status != 500, text
        return response.status, json.loads(text)

    def await_serving(self):
        eventually(lambda: self.ask("/seats/none")[0] == 404, timeout=3 * TIMEOUT)


class Load:
    """Customers who try to book the same seats in turn, at any instance. They also hold seats, and abandon those."""

    def __init__(self, instances):
        self._instances, self.stopping = instances, threading.Event()
        self.booked, self.refused = [], []

    def run(self, seed):
        chance, customer = random.Random(seed), f"customer-{seed}"
        for number in itertools.takewhile(lambda _: not self.stopping.wait(0.02), itertools.count()):
            order = {"customer": customer, "seats": [f"s{number}"], "hold_seconds": 60}
            if number % 10 == seed:
                chance.choice(self._instances).ask("/holds", order | {"seats": [f"h{number}"], "hold_seconds": 1})
            while (status := chance.choice(self._instances).ask("/bookings", order)[0]) == 503:
                if self.stopping.wait(0.02):
                    return
            {200: self.booked, 409: self.refused}[status].append((f"s{number}", customer))

    def await_more(self):
        goal = len(self.booked) + 10
        eventually(lambda: len(self.booked) >= goal)


def releases(root):
    """Yield a folder with the code of each release."""
    folder = shutil.copytree(EXAMPLE, root / "release")
    yield folder
    for patch in sorted(EXAMPLE.glob("*.patch")):
        folder = shutil.copytree(folder, root / patch.stem)
        subprocess.run(["git", "apply", patch], cwd=folder, check=True)
        yield folder


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_no_reservation_is_lost_or_doubled_while_a_field_is_renamed_and_a_command_deleted(cluster, tmp_path):
    peers, (first, second, third) = new_peers(), releases(tmp_path)
    instances = [Instance(cluster, peers, listen) for listen in peers]
    load = Load(instances)

    def deploy(release):
        for instance in instances:
            instance.stop()
            load.await_more()
            instance.start(release)
            instance.await_serving()
            load.await_more()

    with contextlib.ExitStack() as stack:
        for instance in instances:
            instance.start(first)
            stack.callback(instance.stop)
        for instance in instances:
            instance.await_serving()
        operator = stack.enter_context(sm.connect(instances[0].data_dir, timeout=TIMEOUT))
        pool = stack.enter_context(ThreadPoolExecutor(CUSTOMERS))
        stack.callback(load.stopping.set)
        customers = [pool.submit(load.run, seed) for seed in range(CUSTOMERS)]
        load.await_more()
        seat, customer = load.booked[0]
        assert instances[1].ask(f"/seats/{seat}") == (200, {"who": customer, "expires": None})

        holder = psutil.Process(operator.status().node.pid)
        assert holder.ppid() == instances[0].process.pid
        holder.kill()
        eventually(lambda: operator.status().node.pid != holder.pid)
        deploy(second)
        eventually(lambda: [(each.storage_version, each.unmigrated) for each in operator.apps.tables()] == [(2, 0)])
        operator.compact()
        assert [each.needed_by for each in operator.apps.commands() if each.name == "reservations.book"] == [[]]
        deploy(third)

        load.stopping.set()
        for each in customers:
            each.result()
        eventually(lambda: not any(row.key.startswith("h") for row in operator.apps.rows("seats")))
        rows = {row.key: row.record for row in operator.apps.rows("seats")}
        assert instances[2].ask(f"/seats/{seat}") == (200, {"holder": customer, "expires": None})
        assert "reservations.book" not in [each.name for each in operator.apps.commands()]
        assert operator.check().consistent

    print(f"{len(load.booked):,} bookings and {len(load.refused):,} refusals")
    assert len(dict(load.booked)) == len(load.booked)
    assert [rows[seat] for seat, _ in load.booked] == [{"holder": who, "expires": None} for _, who in load.booked]
    assert load.refused and all(rows[seat]["holder"] != who for seat, who in load.refused)
