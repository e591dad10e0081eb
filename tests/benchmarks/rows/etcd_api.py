"""Puts through etcd's API, by etcd's own Go client, which reaches all three members of each side over http://."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.benchmarks import load
from tests.benchmarks.rows.puts import WRITERS
from tests.benchmarks.run import alternate
from tests.benchmarks.sides import etcd, ours
from tests.benchmarks.table import Figure, at_least, at_most

_SOURCE = Path(__file__).parents[1] / "etcd_load.go"
_GOPATH = Path("/usr/share/gocode")


def measure(run):
    rounds, busy_seconds, alone_seconds = run.size((5, 8, 3), quick=(2, 1, 0.5))
    program = _build(run.root / "etcd_load")

    def in_turns(writers, seconds, *sides):
        options = f"-writers={writers}", f"-bytes={load.VALUE_BYTES}", f"-duration={seconds}s"

        def once(urls):
            # The environment is empty, so that the client uses no proxy.
            return json.loads(subprocess.check_output([program, *options, *urls], env={}))

        return alternate(rounds, once, *sides)

    with ours.running(run.root, "--etcd", "http://127.0.0.1:0") as us, etcd.running(run.root) as peer:
        sides = [node.etcd_url for node in us.members], [member.url for member in peer.members]
        busy, alone = in_turns(WRITERS, busy_seconds, *sides), in_turns(1, alone_seconds, *sides)
    yield _figure(f"puts/s, {WRITERS} writers", busy, "puts_per_second", at_least(0.6))
    yield _figure("ms a put, one writer", alone, "median_ms", at_most(2))
    yield _figure("its p99", alone, "p99_ms")


def _figure(work, reports, field, goal=None):
    us, peer = ([report[field] for report in side] for side in reports)
    return Figure(work, us, "etcd", peer, goal)


def _build(program):
    """Compile the load program against Debian's copy of etcd's source, which needs no download of Go modules."""
    if not (shutil.which("go") and (_GOPATH / "src/go.etcd.io/etcd/clientv3").exists()):
        etcd.install_packages("golang-go", "golang-etcd-server-dev")
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": str(_GOPATH)}
    subprocess.run(["go", "build", "-o", program, _SOURCE], env=environment, check=True)
    return program
