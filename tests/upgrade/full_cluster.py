"""Three managers and a runner of the last release, with every kind of state that it has, and the checks of that state.

`programs/` has what fills and reads the cluster. The release's own Python runs those.
"""

import contextlib
import json
import re
import subprocess
from collections import Counter
from pathlib import Path

from tests.formats.releases import HERE as FORMATS
from tests.system.containers.machines import Machines
from tests.system.containers.rigs import IMAGE, page
from tests.system.faults.disks import mounting
from tests.system.harness import TIMEOUT, eventually
from tests.upgrade.installations import RELEASE, join

PROGRAMS = Path(__file__).with_name("programs")
ROLES = "reader", "writer", "operator", "admin"
ENDED = "ended", "ended-everywhere", "failed", "blocked", "repeated", "unprivileged", "stopped"
_ONLY_A_TIMER = "raftctl.ring.rests"
"""This table has a row only for a moment, between two rounds of moving runners to other gateways."""
_FILLING_TIMEOUT = 5 * TIMEOUT
_DEPOSIT = """
import piggy, statemachine as sm
print(sm.connect(credentials="writer.json").call(piggy.deposit, "ada", 1))
"""


def part_like(found, model):
    """Return `found` without the fields that a later release has added to those of `model`."""
    if isinstance(found, dict) and isinstance(model, dict):
        return {name: part_like(found[name], model[name]) for name in model if name in found}
    return found


class FullCluster:
    """`before` is what the release's library showed once the cluster was full."""

    def __init__(self, cluster, release, folder):
        self.cluster, self.release, self.folder = cluster, release, folder
        self.backup = folder / "cluster.backup"
        self._made = contextlib.ExitStack()
        cluster.env["PYTHONPATH"] = str(FORMATS / "app")
        self.machines = Machines(cluster, self._made.enter_context(mounting(cluster)), folder)
        self._made.callback(self.machines.close)

    def close(self):
        self._made.close()

    def fill(self, layout, examples):
        cluster, options = self.cluster, ("--app", "piggy:app", "--cpu", "8", "--label", "zone=east")
        cluster.nodes.append(first := self.machines.add_node())
        first.bootstrap("--node-ttl", "20s", *options)
        cluster.nodes += [join(cluster, "manager", *options, node=self.machines.add_node()) for _ in range(2)]
        cluster.runners.append(join(cluster, "runner", "--cpu", "8", node=self.machines.add_node()))
        first.run("node", "rm", join(cluster, "runner", node=self.machines.add_node()).name)
        self.manager, self.everyone = first, [*cluster.nodes, *cluster.runners]
        self._clients_host = self.machines.add_host()

        (self.folder / "examples").symlink_to(examples)
        self.run(self.release.python, PROGRAMS / "fill.py", first.data_dir, layout, timeout=_FILLING_TIMEOUT)
        self.workers = [self._start_worker("first", "holder", "elected"), self._start_worker("second")]
        eventually(lambda: self._count_rows()["raftctl.locks.contenders"] == 4)

        self.before, self.runs_before = self.survey(self.release), self.runs()
        assert [table for table, rows in self._count_rows().items() if not rows and table != _ONLY_A_TIMER] == []
        assert {node["version"] for node in self.before["nodes"].values()} == {RELEASE}
        assert set(self.before["plan"].values()) == {"none"}
        self.check_services()

    def run(self, *command, code=0, timeout=TIMEOUT, **options):
        """Run a program on the manager's machine, and return what it printed."""
        options = {"env": self.cluster.env, "timeout": timeout, **options}
        done = subprocess.run([*self.manager.prefix, *command], capture_output=True, text=True, **options)
        assert done.returncode == code, f"{command} exited {done.returncode}:\n{done.stderr}"
        return done.stdout

    def survey(self, installation):
        found = json.loads(self.run(installation.python, PROGRAMS / "survey.py", self.manager.data_dir))
        for name in "yearly", "after-yearly":  # A release may reword why a job waits, but not move its next run.
            found["jobs"][name]["reason"] = re.findall(r"\d{4}-02-29T[\d:+]+", found["jobs"][name]["reason"])
        assert found["jobs"]["yearly"]["reason"]
        return found

    def runs(self):
        """Return how often each slot has run, as its tasks have recorded, by "JOB SLOT"."""
        return Counter(
            line for path in ("runs", "common/runs") for line in (self.folder / path).read_text().splitlines()
        )

    def let_tasks_end(self):
        for path in ("open", "common/open"):
            (self.folder / path).touch()

    def check_unchanged(self, installation, *parts):
        """Check that the library of an installation shows these parts of the state as they were."""
        after = self.survey(installation)
        for part in parts:
            expected = self._lasting(part, self.before[part])
            assert part_like(after[part], expected) == expected, part

    def check_ended_jobs(self, installation):
        after = self.survey(installation)
        jobs = {name: self.before["jobs"][name] for name in (*ENDED, "yearly")}
        tasks = {key: task for key, task in self.before["tasks"].items() if task["job"] in ENDED}
        assert part_like(after["jobs"], jobs) == jobs
        assert part_like(after["tasks"], tasks) == tasks
        assert "removed" not in after["jobs"]

    def check_results(self):
        """Read what the jobs that ended under the release left on the runner. Nobody has read that before."""
        run = self.manager.run
        assert run("job", "logs", "ended").stdout == "one open sesame\ntwo open sesame\n"
        assert run("job", "logs", "unprivileged").stdout == "nobody\n"
        assert self.manager.json("job", "fetch", "ended", "out")["files"] == 2
        assert (self.folder / "out/1/result").read_text() == "two open sesame\n"

    def check_services(self):
        for node in self.everyone:
            assert page(self.manager, node, 8080).startswith("version 1 on n")
            assert page(self.manager, node, 8081) == "boxed\n"

    def check_credentials(self, installation):
        """Each role can do what the release let it do, and nothing that needs the next role."""
        needs = (
            ("kv", "get", "plain"),
            ("kv", "put", "written", "later"),
            ("run", "--node", "n4", "--", "true"),
            ("node", "label", "n4", "seen=yes"),
        )
        for number, role in enumerate(ROLES):
            command = installation.raftctl, "--credentials", f"{role}.json"
            self.run(*command, *needs[number])
            if role != ROLES[-1]:
                self.run(*command, *needs[number + 1], code=1)

    def check_stored_for_later(self):
        """Use what the release stored and no listing shows: an app's rows, a password, and shipped files."""
        assert self.run(self.release.python, "-c", _DEPOSIT) == "6\n"
        login = "registry", "login", "registry.invalid", "--username", "ada"
        assert not self.manager.json(*login, input="hunter2")["changed"]
        self.manager.run("job", "rerun", "yearly")
        self.manager.run("job", "wait", "yearly")
        self.manager.run("job", "wait", "after-yearly")
        assert self.manager.run("job", "logs", "yearly").stdout == " open sesame\n"

    def check_join_code_and_registry(self):
        """Join a node with the release's unused code. It has no copy of the image, and so pulls it."""
        (node := self.machines.add_node()).join_with(self.manager.address, (self.folder / "code").read_text())
        assert self.manager.run("run", "--node", node.name, "--image", IMAGE).stdout == "entry default\n"

    def check_schedule_goes_on(self):
        begun = self.manager.json("job", "inspect", "ticking")["iteration"]
        eventually(lambda: self.manager.json("job", "inspect", "ticking")["iteration"] > begun)

    def check_workers(self):
        """The first worker still has the lock and leads. The second is next, and neither has lost a write."""
        tokens = []
        for name, worker in zip(("first", "second"), self.workers, strict=True):
            for key in ("holder", "elected"):
                eventually(lambda key=key, name=name: self._get(key).startswith(name))
            tokens.append(int(self._get("holder").split()[1]))
            assert self._get(f"workers/{name}") == "here"
            count, errors = worker.communicate(timeout=TIMEOUT)
            assert (worker.returncode, count.strip()) == (0, self._get(f"count/{name}")), errors
        assert tokens[0] < tokens[1]
        assert self.manager.json("kv", "ls", "workers/") == []

    def _get(self, key):
        return self.manager.run("kv", "get", key, code=None).stdout

    def _lasting(self, part, rows):
        """Leave out what changes by itself, or through the upgrade."""
        if part == "nodes":
            passing = "version", "leader", "gateway", "tasks", "used_cpu", "reason"
            return {name: {key: row[key] for key in row if key not in passing} for name, row in rows.items()}
        return {name: row for name, row in rows.items() if not name.startswith(("count/", "ticking"))}

    def _start_worker(self, name, *keys):
        """Start a client on a machine that keeps its power, and wait until it has written these keys."""
        command = *self._clients_host.prefix, self.release.python, PROGRAMS / "worker.py", name, "writer.json"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        worker = self._made.enter_context(subprocess.Popen(command, cwd=self.folder, text=True, **pipes))
        self._made.callback(worker.kill)
        eventually(lambda: all(map(self._get, keys)))
        return worker

    def _count_rows(self):
        self.backup.unlink(missing_ok=True)
        self.manager.run("snapshot", "save", self.backup)
        return json.loads(self.run(self.release.python, PROGRAMS / "count_rows.py", self.backup))
