"""Helpers for disk tests: disks, payloads that write to them, and the kernel's list of mounts."""

import contextlib
import os
import secrets
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import statemachine as sm
from raftctl.runner.disks.volumes import MOUNTS
from tests.system.faults.host import require_root_and, system
from tests.system.harness import TIMEOUT, Cluster, eventually


@contextlib.contextmanager
def cluster_with_disks(root):
    """Run a cluster, and unmount what its nodes leave mounted once they have ended.

    That also frees the loop devices.
    """
    try:
        with Cluster(root) as made:
            yield made
    finally:
        for point in (MOUNTS / volume.name for volume in root.glob("*/disks/*")):
            for _ in mounts_at(point):
                system("umount", "--lazy", point)
            if os.path.exists(point):
                point.rmdir()


def mounts_at(point):
    return [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if line.split()[4] == str(point)]


def loop_devices_of(folder):
    found = []
    for record in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):  # It may belong to another test, and be disappearing.
            if record.read_text().startswith(f"{folder}/"):
                found.append(record.parts[3])
    return found


class Write(NamedTuple):
    token: int
    node: str
    job: str
    time: float


class Disk:
    """A disk that belongs to one test. `place` is a node, or the path of a shared disk."""

    def __init__(self, cluster, client, place, kind="dir", size="16MiB"):
        self.name, self._cluster, self._client, self.jobs = f"d{secrets.token_hex(4)}", cluster, client, []
        self.variable, self.fence = (f"RAFTCTL_{what}_{self.name.upper()}" for what in ("DISK", "FENCE"))
        if kind == "block":
            require_root_and("mkfs.ext4", "umount")
        if isinstance(place, Path):
            place.mkdir(exist_ok=True)
            client.disks.create(self.name, kind="shared", path=place)
        else:
            client.disks.create(self.name, kind=kind, node=place.name, size=size if kind == "block" else None)

    @property
    def info(self):
        return self._client.disks.inspect(self.name)

    @property
    def node(self):
        name = self.info.node
        return next(node for node in self._cluster.nodes + self._cluster.runners if node.name == name)

    @property
    def folder(self):
        """Where a dir or shared disk's files are, or a block disk's image."""
        found = self.info
        return Path(found.path) if found.path else self.node.data_dir / "disks" / found.volume

    @property
    def point(self):
        return MOUNTS / self.info.volume

    def copies(self):
        """Return the nodes that have a volume of this disk, complete or not."""
        return sorted(path.parents[1].name for path in self._cluster.root.glob(f"*/disks/*{self.name}-*"))

    def await_state(self, state):
        eventually(lambda: self.info.state == state)

    def submit(self, command, **fields):
        """Submit a job that runs a script in the disk's directory, and return the job's name."""
        if isinstance(command, str):
            command = f'cd "${self.variable}" || exit; {command}'
        self.jobs.append(name := f"job-{secrets.token_hex(4)}")
        self._client.jobs.submit(sm.Job(name=name, command=command, disks=[self.name], **fields))
        return name

    def run(self, script, **fields):
        """Run a script on the disk, wait until the disk is free again, and return what the script printed."""
        name = self.submit(script, **fields)
        assert self._client.jobs.wait(name, TIMEOUT).state == "succeeded", self._client.jobs.why(name)
        self.await_state("ready")
        return b"".join(self._client.jobs.output(self._client.jobs.tasks(name)[-1].id)).decode()

    def submit_writer(self, times=10**6, **fields):
        """A child of the payload appends to the journal fifty times a second. Both ignore the stop signal."""
        write = f'read now _ < /proc/uptime; echo "${self.fence} $RAFTCTL_NODE $RAFTCTL_JOB $now" >> journal'
        script = f"trap '' TERM; n=0; while [ $((n += 1)) -le {times} ]; do {write}; sleep 0.02; done & wait"
        shortest_lease = {} if fields.get("kind") == "service" else {"lost_after": 0}
        return self.submit(script, **{"stop": {"grace": 0.1}, **shortest_lease, **fields})

    def end_jobs(self):
        for name in self.jobs:
            with contextlib.suppress(sm.Rejected):
                self._client.jobs.stop(name)


class Journal:
    """A file that all writers append to, so that the order of its lines is the order of their writes."""

    def __init__(self, folder):
        self._path = folder / "journal"

    def turns(self):
        """Return the writes, grouped into consecutive runs that have the same fencing token."""
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        writes = (Write(int(token), node, job, float(time)) for token, node, job, time in map(str.split, lines))
        return [list(run) for _, run in groupby(writes, lambda write: write.token)]

    def await_turn(self, number, writes=1):
        """Wait for the run of writes with this number, counted from 1, and return its latest write."""
        eventually(lambda: len(turns := self.turns()) > number or (len(turns) == number and len(turns[-1]) >= writes))
        return self.turns()[number - 1][-1]

    def check(self):
        """Assert that no two writers overlapped, in which case a token would follow a larger one. Return the runs."""
        turns = self.turns()
        tokens = [turn[0].token for turn in turns]
        assert tokens == sorted(tokens)
        return turns
