"""A node in the guest, and the checks that every kind of unit must pass."""

import json
import secrets
import shlex

MIB = 2**20
HOG = ["python3", "-c", f"import time; held = b'x' * {200 * MIB}; time.sleep(200)"]
LIMITS = {"cpu": 0.2, "memory": "64MiB", "processes": 20}


class Node:
    """The node of one user of the guest. With `is_login`, its units belong to that user's own service manager."""

    def __init__(self, machine, user, *, is_login=False):
        self.machine, self.user = machine, user
        self._systemctl = f"systemctl --user --machine {user}@" if is_login else "systemctl"
        self._raftctl = f"setpriv --reuid {user} --regid {user} --init-groups --reset-env raftctl"
        self._raftctl += "" if is_login else " -d /var/lib/raftctl"

    def systemctl(self, arguments):
        return self.machine.run(f"{self._systemctl} {arguments}")

    def attempt(self, arguments):
        return self.machine.attempt(f"{self._raftctl} --request-timeout 60s {arguments}")

    def run(self, arguments):
        return self.machine.run(f"{self._raftctl} --request-timeout 60s {arguments}")

    def json(self, arguments):
        return json.loads(self.run(f"--format json {arguments}"))

    def await_health(self):
        """Wait until the node is healthy, and return the detail of each check by its name."""
        return {check["name"]: check["detail"] for check in self.json("status --wait 3m")["checks"]}

    def apply(self, *jobs):
        """Apply these jobs, and return the names that they were given."""
        named = [{"name": f"job-{secrets.token_hex(3)}"} | job for job in jobs]
        self.machine.run(f"printf %s {shlex.quote(json.dumps(named))} > /tmp/jobs.json")
        self.run("apply -f /tmp/jobs.json")
        return [job["name"] for job in named]

    def tasks(self, job):
        return sorted(self.json(f"task ls {job}"), key=lambda task: task["attempt"])

    def start(self, *jobs):
        """Apply these jobs, and return the task of each once it runs."""
        return [self._await_state(name, "running") for name in self.apply(*jobs)]

    def finish(self, job):
        """Run a job with one slot to its end, and return its task."""
        [name] = self.apply(job)
        return self._await_state(name, "succeeded", "failed")

    def remove(self):
        """Stop the node and its tasks, and delete its units and its data."""
        self.systemctl("disable --now raftctl")
        self.systemctl("stop raftctl-tasks raftctl.slice")
        self.machine.run("rm -rf /var/lib/raftctl /etc/systemd/system/raftctl*; systemctl daemon-reload")

    def _await_state(self, job, *states):
        def found():
            tasks = self.tasks(job)
            assert not any(task["state"] == "failed" and "failed" not in states for task in tasks), tasks
            return next((task for task in tasks if task["state"] in states), None)

        return self.machine.until(found)


def install_system_units(machine, user):
    """Set up a new cluster unattended, as the manual says."""
    machine.run(
        f"raftctl systemd install --run-as {user}; systemctl daemon-reload\n"
        "echo RAFTCTL_ARGS=start --peers 192.0.2.1:7444 --advertise 192.0.2.1:7444 > /etc/raftctl.env\n"
        f"echo RAFTCTL_CLUSTER_SECRET={secrets.token_hex(32)} >> /etc/raftctl.env\n"
        "chmod 600 /etc/raftctl.env; systemctl enable --now raftctl"
    )
    (node := Node(machine, user)).await_health()
    return node


def check_limits(node):
    """A task's limits are set in its cgroup, and the kernel kills it at its memory limit."""
    show = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat cpu.max memory.max memory.swap.max pids.max; pwd"
    shown, hog = (node.finish({"command": command, "resources": LIMITS}) for command in (show, HOG))

    *limits, group = node.run(f"task logs {shown['id']}").splitlines()
    assert limits == ["20000 100000", str(64 * MIB), "0", "20"]
    assert group.endswith(f"/raftctl.slice/raftctl/raftctl-{shown['id']}")
    assert node.machine.attempt(f"test -e {shlex.quote(group)}").code == 1
    assert (hog["exit_code"], hog["reason"]) == (137, "out of memory: killed at its limit of 64 MiB")
    assert node.await_health()["limits"] == "enforced, with cgroups v2"


def check_restarts(node, *jobs):
    """Tasks with and without limits, and those of `jobs`, outlive every way of restarting the daemon's unit."""
    sleep = {"command": ["sleep", "3000"]}
    _, limited, *_ = tasks = node.start(sleep, sleep | {"resources": LIMITS}, *jobs)
    limits = f"cd /sys/fs/cgroup$(cut -d: -f3 /proc/{limited['pid']}/cgroup); cat cpu.max memory.max pids.max"
    daemons = {node.json("status")["node"]["pid"]}

    for steps in (["restart raftctl"], ["stop raftctl", "daemon-reload", "start raftctl"], []):
        for step in steps:
            node.systemctl(step)
        if not steps:
            node.machine.run(f"kill -KILL {node.systemctl('show --property MainPID --value raftctl')}")
        daemons.add(node.json("status --wait 3m")["node"]["pid"])

    assert len(daemons) == 4
    for task in tasks:
        assert [(each["pid"], each["state"]) for each in node.tasks(task["job"])] == [(task["pid"], "running")]
        assert node.machine.is_alive(task["pid"])
    assert node.machine.run(limits).splitlines() == ["20000 100000", str(64 * MIB), "20"]
    for task in tasks:
        node.run(f"job stop {task['job']}")


def check_capacity(node):
    """The node offers what its slice allows, from when a limit is set until it is lifted."""

    def offered():
        [found] = node.json("node ls")
        return found["cpu"], found["memory"]

    whole = offered()

    node.systemctl("set-property --runtime raftctl.slice MemoryMax=512M CPUQuota=80%")
    node.machine.until(lambda: offered() == (0.8, 512 * MIB))
    node.systemctl("set-property --runtime raftctl.slice MemoryMax=infinity CPUQuota=")
    node.machine.until(lambda: offered() == whole)


def check_shutdown(node, *, mounts="", before=lambda: None, **fields):
    """At shutdown a task gets one signal and its whole grace, with its mounts and the network. Its slot is rerun."""
    record = f"/var/tmp/record-{secrets.token_hex(3)}"
    command = f"exec python3 /usr/local/lib/slow_to_stop.py {record} /srv/remote {mounts}"
    [task] = node.start({"command": command, "stop": {"grace": "5m"}} | fields)
    node.machine.until(lambda: node.machine.attempt(f"test -s {record}").code == 0)
    before()

    node.machine.reboot()

    seen = json.loads(node.machine.run(f"cat {record}"))
    assert seen == {"finished": True, "signals": 1, "unmounted": [], "has_network": True}, seen
    node.await_health()
    node.run(f"job wait {task['job']}")
    assert [each["state"] for each in node.tasks(task["job"])] == ["lost", "succeeded"]
