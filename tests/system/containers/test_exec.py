"""`task exec` and `uses` in containers."""

import psutil
import pytest

from tests.system.containers.rigs import IMAGE, fill_registry, web
from tests.system.harness import eventually
from tests.system.services.rigs import apply, running
from tests.system.terminal import Terminal

pytestmark = pytest.mark.thorough


def test_a_command_runs_inside_the_container_and_ends_with_its_client(hosts, layout):
    fill_registry(node := hosts.add(), layout)
    idle = {"name": "idle", "image": IMAGE, "command": ["sleep", "600"], "user": "1234", "stop": {"grace": 0}}
    apply(node, [web(publish=8080), idle | {"env": {"WORD": "kept"}, "uses": ["web"]}])
    [task] = eventually(lambda: running(node, "idle"))
    node.run("job", "wait", "web")
    status = "grep -E 'Seccomp:|CapBnd' /proc/%s/status; cat /proc/%s/cgroup"

    def inside(script, **options):
        return node.run("task", "exec", task.id, "--", "sh", "-c", script, **options).stdout

    assert inside("echo $WORD $(id -u); cat; exit 3", input=b"\0\xff", text=False, code=3) == b"kept 1234\n\0\xff"
    assert (
        inside('wget -qO- "http://$RAFTCTL_SERVICE_WEB_HTTP/"') == inside(f"wget -qO- {running(node)[0].ip}:8000") != ""
    )
    assert inside(status % ("self", "self")) == inside(status % (1, 1))

    script = "trap 'stty size' WINCH; trap 'exit 9' INT; echo $TERM; while :; do sleep 0.05; done"
    with Terminal(node, "task", "exec", task.id, "--", "sh", "-c", script) as terminal:
        terminal.read("xterm")
        terminal.resize(30, 100)
        assert "30 100" in terminal.read("30 100")
        terminal.type(b"\x03")
        assert terminal.wait() == 9

    def sleepers():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "7654"]]

    with node.connect() as client:
        with client.jobs.exec(task.id, "sleep 7654; true"):
            eventually(sleepers)
        eventually(lambda: not sleepers())
        with client.jobs.exec(task.id, ["sleep", "7654"]) as process:
            eventually(sleepers)
            client.jobs.stop(task.job)
            assert process.wait() == 137
        assert client.jobs.wait(task.job).state == "stopped"
