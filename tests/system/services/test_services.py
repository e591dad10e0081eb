"""Services on a cluster that they share."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import psutil
import pytest

import statemachine as sm
from tests.system.harness import eventually, is_alive
from tests.system.services.rigs import answer, apply, free_port, get, host_of, running, web

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def client(node):
    """Yield a client of the shared cluster, and remove every service after the test."""
    with node.connect() as made:
        yield made
        for job in [job for job in made.jobs.list() if job.kind == "service"]:
            made.jobs.stop(job.name)
            made.jobs.wait(job.name)
            made.jobs.remove(job.name)


def split(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


def test_the_example_is_served_through_every_node(shared, node, client, tmp_path):
    file, port = shutil.copytree(DOCS / "examples/web", tmp_path / "web") / "web.yaml", free_port()
    assert file.read_text() in (DOCS / "services.md").read_text()
    file.write_text(file.read_text().replace("8080", str(port)))

    node.run("apply", "-f", file, "--wait")

    everyone = {f"version 1 on {each.name}\n" for each in shared.nodes}
    for host in map(host_of, shared.nodes):
        eventually(lambda host=host: {answer(host, port) for _ in range(3)} == everyone)
    listed = node.json("job", "addresses", "web")
    assert {get(*split(each["address"])) for each in listed} == everyone
    assert len({split(each["address"])[1] for each in listed}) == 3


@pytest.mark.thorough
def test_a_task_leaves_the_watch_and_finishes_its_request_before_it_is_signalled(client):
    client.jobs.apply(sm.Job(**web()))
    updates = client.jobs.watch_addresses("web")
    [listed], [task] = next(filter(None, updates)), client.jobs.tasks("web")

    with socket.create_connection(split(listed.address)) as slow:
        client.jobs.stop("web")
        assert next(updates) == []
        with pytest.raises(sm.Timeout):
            client.jobs.wait("web", timeout=2)
        slow.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert slow.makefile("rb").read().endswith(b"\r\n1")

    eventually(lambda: not is_alive(task.pid))


@pytest.mark.thorough
def test_a_crash_loop_shows_in_why_with_its_exit_and_output(node, client):
    apply(node, {"name": "crasher", "kind": "service", "command": "echo no config >&2; exit 7"})

    def why():
        return "crash loop" in (told := node.run("job", "why", "crasher").stdout) and told

    told = eventually(why)
    assert "last with: exit code 7" in told and "  no config" in told


def test_a_task_that_stays_unhealthy_is_restarted_and_says_why(client):
    health = {"command": "test ! -e sick && test -n $RAFTCTL_PORT_HTTP", "interval": "100ms", "restart_after": "100ms"}
    client.jobs.apply(sm.Job(**web(health=health)))
    assert client.jobs.wait("web").healthy == 1
    [first] = client.jobs.tasks("web")

    Path(psutil.Process(first.pid).cwd(), "sick").touch()

    eventually(lambda: [task.healthy for task in client.jobs.tasks("web")] == [None, True])
    assert client.jobs.tasks("web")[0].reason == "unhealthy: its check ended with exit code 1"


@pytest.mark.thorough
def test_a_port_that_a_node_cannot_bind_shows_in_its_status_until_it_can(node, client):
    port = free_port()
    with socket.create_server((host_of(node), port)):
        apply(node, web(publish=port), "--wait")
        eventually(
            lambda: f"cannot publish {port} for web: Address already in use" in node.run("status", code=None).stdout
        )

    eventually(node.is_healthy)
    assert get(host_of(node), port) == "1"


@pytest.mark.thorough
def test_a_proxy_that_dies_is_started_again(node, client):
    apply(node, web(publish=(port := free_port())), "--wait")
    eventually(lambda: answer(host_of(node), port))

    def proxies():
        with contextlib.suppress(psutil.Error):
            return [each for each in psutil.Process(node.pid).children() if "raftctl.runner.proxy" in each.cmdline()]

    [proxy] = proxies()
    proxy.kill()

    eventually(lambda: proxies() not in (None, [], [proxy]) and answer(host_of(node), port) == "1")


@pytest.mark.thorough
def test_a_bad_change_says_so_and_leaves_the_running_service_alone(node, client):
    apply(node, web(publish=(port := free_port())), "--wait")
    before = running(node)

    for job, code, words in (
        (web(health={"http": "/", "port": "htp"}), 2, "unknown port, 'htp'. Its ports are http"),
        (web(retries=2), 2, "`retries` is only for batch jobs"),
        (web(name="other", publish=port), 1, f"job other cannot publish port {port}: job web does"),
    ):
        assert words in apply(node, job, code=code).stderr
    too_large = json.dumps(web(resources={"cpu": 2}, constraints={"node": before[0].node}))
    assert "beside the old ones" in node.run("plan", "-f", "-", input=too_large).stderr

    assert (running(node), client.jobs.inspect("web").iteration) == (before, 1)
