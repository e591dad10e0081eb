"""Containers on three hosts that share a registry: a manager, and two runners."""

import contextlib
import http.client
import os
import secrets
import signal
import ssl
import subprocess

import psutil
import pytest

import statemachine as sm
from statemachine.model.containers import registries
from tests.system.containers import trials
from tests.system.containers.rigs import (
    IMAGE,
    VOLATILE,
    Hosts,
    containerd_of,
    fill_registry,
    finish,
    holdings,
    inside,
    output,
    page,
    web,
    why,
)
from tests.system.faults.host import system
from tests.system.harness import Cluster, eventually, is_alive
from tests.system.processes import descendants
from tests.system.services.rigs import Traffic, apply, host_of, running
from transports import certificates

pytestmark = pytest.mark.thorough

PASSWORD, HASHED = "open sesame", "$2b$04$M9ksrkR/2/W5o9i8ITLSV.SZamV9Pt82SM6IkZO.dIW8.xENEaxba"


@pytest.fixture(scope="module")
def three(tmp_path_factory, layout):
    with Cluster(tmp_path_factory.mktemp("containers")) as made, contextlib.closing(Hosts(made)) as hosts:
        fill_registry(hosts.add("--node-ttl", "2m"), layout)
        hosts.add(role="runner")
        hosts.add(role="runner")
        yield made


@pytest.fixture
def nodes(three):
    """Yield the nodes, and check after the test that nothing is left of its containers once its jobs are stopped."""
    yield (everyone := [*three.nodes, *three.runners])
    with everyone[0].connect() as client:
        for name in {job.name for job in client.jobs.list() if not job.state.is_final} - {registries.JOB}:
            client.jobs.stop(name)
    for node in everyone:
        eventually(lambda node=node: holdings(node) == {})


@pytest.fixture
def manager(nodes):
    return nodes[0]


def await_ready(nodes):
    """Wait until every node is ready to run containers, so that replicas are spread over them."""
    apply(nodes[0], {"name": f"all-{secrets.token_hex(3)}", "image": IMAGE, "mode": "global"}, "--wait")
    for node in nodes:
        eventually(lambda node=node: "running, in" in node.check("containers").detail)


def test_a_service_answers_on_every_host_through_an_update_and_the_deaths_of_daemons(three, nodes, manager):
    await_ready(nodes)
    apply(manager, web("1", replicas=3, publish=8080), "--wait")
    by_node = {task.node: task for task in running(manager)}
    assert [page(manager, node, 8080) for node in nodes] == ["1"] * 3
    assert sorted(by_node) == ["n1", "n2", "n3"]
    assert manager.check("containers").detail.startswith("1 running")
    assert set(holdings(nodes[1])) == {
        "addresses",
        "namespaces",
        "devices",
        "mounts",
        "snapshots",
        "cgroups",
        "forwards",
    }
    assert manager.run("task", "logs", by_node["n2"].id).stdout == "serving\n"
    fetch = ["wget", "-qO-", f"http://{by_node['n3'].ip}:8000/"]
    assert finish(manager, command=fetch, constraints={"node": "n2"})[1] == "1"

    with inside(manager), Traffic(map(host_of, nodes), 8080) as traffic:
        apply(manager, web("2", replicas=3, publish=8080), "--wait")
    assert (traffic.errors, set(traffic.answers)) == ([], {"1", "2"})
    print(f"{traffic.answers.total()} requests were answered during the update")

    eventually(lambda: len(running(manager)) == 3)
    before = running(manager)
    with inside(manager), Traffic([host_of(manager)], 8080) as traffic:
        (killed := containerd_of(nodes[1])).kill()
        nodes[2].kill()
        nodes[2].start()
        eventually(lambda: containerd_of(nodes[1]) not in (None, killed))
        await_ready(nodes)
    assert (traffic.errors, running(manager)) == ([], before)
    assert all(is_alive(task.pid) for task in before)


def test_starts_of_which_half_fail_leave_nothing_behind(three, nodes, manager):
    trials.starts_and_failures(nodes, 30)

    assert "no-such-program" in why(manager, "no-program")
    assert "its image has no user stranger" in why(manager, "no-user")
    assert "memory" in why(manager, "too-large")


def test_args_go_to_the_entry_point_and_a_command_replaces_it(three, manager):
    assert manager.run("run", "--image", IMAGE).stdout == "entry default\n"
    assert finish(manager, args=["a b", "c"])[1] == "entry a b c\n"
    assert finish(manager, command="echo $$ $PWD $BAKED $KEPT", env={"BAKED": "over"})[1] == "1 /srv over in\n"


def test_a_container_has_its_user_files_disks_and_outputs(three, manager, tmp_path):
    (tmp_path / "input").write_text("shipped\n")
    manager.run("disk", "create", "cache")
    script = 'id -u; id -g; cat input; echo kept >"$RAFTCTL_DISK_CACHE/file"; echo made >result'
    options = "--user", "app", "--file", tmp_path / "input", "--disk", "cache", "--output", "result"

    done = manager.run("run", "--image", IMAGE, *options, "--collect", tmp_path, "--", "sh", "-c", script)

    assert done.stdout.split() == ["1234", "4321", "shipped"]
    assert (tmp_path / "0/result").read_text() == "made\n"
    assert finish(manager, command=["cat", "/var/x/file"], disks=[{"name": "cache", "mount": "/var/x"}])[1] == "kept\n"


def test_a_containers_user_gets_shipped_links_and_empty_folders(three, manager, tmp_path):
    (tmp_path / "app/empty").mkdir(parents=True)
    (tmp_path / "app/link").symlink_to("empty")
    options = "--image", IMAGE, "--user", "app", "--file", tmp_path / "app"

    done = manager.run("run", *options, "--", "sh", "-c", "test -L app/link && echo ok >app/link/f && cat app/empty/f")

    assert done.stdout == "ok\n"


def test_a_container_gets_its_own_file_which_is_deleted_when_it_ends(three, manager, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}\n")
    options = "--name", "own-file", "--image", IMAGE, "--user", "app", "--each-file", tmp_path / "*"

    done = manager.run("run", *options, "--", "sh", "-c", 'echo more >>"$RAFTCTL_ITEM"; cat *')

    assert done.stdout == "a\nmore\nb\nmore\n"
    tasks = [task["id"] for task in manager.json("task", "ls", "own-file")]
    assert [os.listdir(work) for task in tasks for work in three.root.glob(f"*/tasks/{task}/work")] == [[], []]


def test_a_containers_user_gets_the_results_of_a_container_on_another_node(three, manager):
    options = "--image", IMAGE, "--user", "app"
    source, target = (("--node", node.name) for node in three.runners)
    manager.run("run", "--name", "maker", *options, *source, "--output", "out", "--", "sh", "-c", "echo made >out")

    script = "echo more >>inputs/maker/0/out; cat inputs/maker/0/out"

    assert manager.run("run", "--input", "maker", *options, *target, "--", "sh", "-c", script).stdout == "made\nmore\n"


def test_a_user_id_that_is_too_large_is_the_reason(three, manager):
    task, _ = finish(manager, user=str(2**32))

    assert task.reason == f"cannot start a container: its image has no user {2**32}"


def test_a_container_sees_its_limits_and_starts_within_few_processes(three, manager):
    files = "memory/memory.limit_in_bytes memory.max cpu/cpu.cfs_quota_us cpu.max pids/pids.max pids.max"
    script = f"cd /sys/fs/cgroup; for f in {files}; do test -e $f && read n _ <$f && echo $n; done; true"

    done = manager.run("run", "--image", IMAGE, "--memory=64MiB", "--cpu=0.5", "--processes=4", "sh", "-c", script)

    assert done.stdout.split() == [str(2**26), "50000", "4"]


def test_a_container_is_killed_first_for_memory_and_its_layer_counts_towards_its_disk_space(three, manager):
    script = "cat /proc/self/oom_score_adj; head -c 3000000 /dev/zero > /big; sleep 600"

    task, printed = finish(manager, command=script, resources={"disk_space": "2MiB"})

    assert (printed, "out of disk space" in task.reason) == ("1000\n", True)


def test_a_container_is_stopped_with_the_signal_that_runc_does_not_pass_on(three, manager):
    script = "trap 'echo stopped; exit' WINCH; echo ready; sleep 600 & wait"
    apply(manager, {"name": "winch", "image": IMAGE, "command": script, "stop": {"signal": "WINCH"}})
    eventually(lambda: "ready" in manager.run("job", "logs", "winch", code=None).stdout)

    manager.run("job", "stop", "winch")

    assert "stopped" in manager.run("job", "logs", "winch").stdout


def test_a_sidecar_shares_the_root_and_network_and_a_health_command_runs_inside(three, nodes, manager):
    value = secrets.token_hex(16)
    manager.run("secret", "put", "key", "-", input=value)
    sidecar = {"name": "probe", "command": "until wget -qO- 127.0.0.1:8000; do sleep 0.1; done; touch /up; sleep 600"}
    health = {"command": ["test", "-e", "/up"], "interval": "200ms"}
    job = web(name="pair", sidecars=[sidecar], health=health, env={}, secrets={"KEY": "key"}, stop={"grace": 0.2})

    apply(manager, job, "--wait")

    [task] = eventually(lambda: running(manager, "pair"))
    assert descendants(task.pid, "httpd")[0].environ()["KEY"] == value
    [home] = [node for node in nodes if node.name == task.node]
    assert output("grep", "-rlF", "-D", "skip", value, home.data_dir / "tasks", home.data_dir / "containers") == ""


def test_a_container_that_is_stopped_during_a_health_command_ends(three, manager):
    apply(manager, web(name="checked", health={"command": ["sleep", "600"], "timeout": "1m"}))
    [task] = eventually(lambda: running(manager, "checked"))
    eventually(lambda: "\tsleep\n" in output("sh", "-c", f"cat /proc/{task.pid}/root/proc/[0-9]*/status"))

    manager.run("job", "stop", "checked")

    eventually(lambda: not is_alive(task.pid))


def test_a_container_dies_with_its_supervisor(three, manager):
    manager.run("run", "--detach", "--name", "orphan", "--image", IMAGE, "--", "sleep", "600")
    runc = psutil.Process(eventually(lambda: running(manager, "orphan"))[0].pid)
    [payload] = eventually(lambda: descendants(runc.pid, "sleep"))

    os.kill(runc.ppid(), signal.SIGKILL)

    eventually(lambda: not is_alive(payload.pid))


def test_a_missing_image_is_named_as_the_reason(three, manager):
    task, _ = finish(manager, image="cluster.local/absent:1")

    assert "cannot pull cluster.local/absent:1: its registry has no such image" in why(manager, task.job)


def test_the_registry_lets_in_only_members_and_only_operators_push(three, nodes, manager, layout, tmp_path):
    [found] = manager.json("job", "addresses", registries.JOB)
    with inside(nodes[1]):
        link = http.client.HTTPSConnection(found["address"], context=ssl._create_unverified_context())
        with contextlib.closing(link):
            link.request("GET", "/v2/box/manifests/1")
            assert link.getresponse().status == 401

    manager.run("user", "add", "viewer", "--role", "reader", "--output", tmp_path / "viewer.json")
    with inside(manager), sm.connect(credentials=tmp_path / "viewer.json") as reader:
        assert IMAGE in [image.name for image in reader.images.list()]
        with pytest.raises(sm.Denied):
            reader.images.push(layout, "cluster.local/mine:1")
    assert "may only read" in nodes[1].run("image", "push", layout, "cluster.local/mine:1", code=1).stderr


def test_a_docker_archive_is_still_pulled_after_the_registry_has_moved(three, manager, layout, tmp_path):
    system("skopeo", "--insecure-policy", "copy", f"oci:{layout}:1", f"docker-archive:{tmp_path}/saved.tar:saved:1")
    manager.run("image", "push", tmp_path / "saved.tar", name := "cluster.local/team/saved:1")

    manager.run("disk", "move", registries.JOB, "n2")
    eventually(lambda: [each["node"] for each in manager.json("job", "addresses", registries.JOB)] == ["n2"])

    assert name in manager.run("image", "ls").stdout
    assert finish(manager, image=name, constraints={"node": "n3"})[1] == "entry default\n"


def test_while_the_registry_is_down_only_a_node_with_a_copy_runs_an_image(three, manager):
    finish(manager, constraints={"node": "n1"})
    manager.run("job", "stop", registries.JOB)
    eventually(lambda: not running(manager, registries.JOB))
    try:
        assert finish(manager, constraints={"node": "n1"})[1] == "entry default\n"
        assert "cluster.local is down" in why(manager, finish(manager, image="cluster.local/box:2")[0].job)
    finally:
        manager.run("registry", "enable")


@pytest.fixture
def other_registry(three, manager, tmp_path):
    """Run an external registry that has a password and its own CA, whose certificate is in `ca.crt`."""
    authority = certificates.Authority(*certificates.Authority.create("other"))
    key, host = certificates.new_key(), host_of(manager)
    certificate = authority.issue(certificates.public_key(key), "other", "registry", (host,))
    config = f"""
        version: 0.1
        storage: {{inmemory: {{}}}}
        http: {{addr: "{host}:5000", tls: {{certificate: tls.crt, key: tls.key}}}}
        auth: {{htpasswd: {{realm: other, path: htpasswd}}}}
    """.rstrip(" ")
    contents = {"ca.crt": authority.certificate, "tls.crt": certificate, "tls.key": key}
    for name, content in (contents | {"htpasswd": f"ada:{HASHED}\n".encode(), "config.yml": config.encode()}).items():
        (tmp_path / name).write_bytes(content)
    command = *manager.prefix, "docker-registry", "serve", "config.yml"
    with subprocess.Popen(command, cwd=tmp_path, env=three.env) as process:
        try:
            eventually(lambda: ":5000" in output(*manager.prefix, "ss", "-ltn"))
            yield f"{host}:5000"
        finally:
            process.kill()


def test_another_registry_is_pulled_from_with_its_ca_and_password(three, manager, other_registry, layout, tmp_path):
    name, login = f"{other_registry}/private:1", ("registry", "login", other_registry, "--ca", tmp_path / "ca.crt")
    access = "--dest-tls-verify=false", f"--dest-creds=ada:{PASSWORD}"
    system(*manager.prefix, "skopeo", "--insecure-policy", "copy", *access, f"oci:{layout}:1", f"docker://{name}")
    assert "certificate" in finish(manager, image=name)[0].reason

    manager.run(*login, "--username", "ada", input="wrong\n")
    assert "401" in finish(manager, image=name)[0].reason

    manager.run(*login, "--username", "ada", input=f"{PASSWORD}\n")
    assert finish(manager, image=name)[1] == "entry default\n"
    assert not list(VOLATILE.glob(f"{manager.id}/hosts-*"))


def test_a_container_prints_100_mb_and_all_of_it_arrives(manager):
    task, printed = finish(manager, command=["seq", "13000000"])

    assert task.state == "succeeded" and len(printed) > 10**8
    assert hash(printed) == hash(output("seq", "13000000"))


def test_python_is_unbuffered_in_a_container_unless_its_job_or_its_image_says_otherwise(manager, layout):
    system("umoci", "config", "--image", f"{layout}:1", "--tag", "buffered", "--config.env=PYTHONUNBUFFERED=")
    system("skopeo", "copy", f"oci:{layout}:buffered", f"oci:{layout}-buffered:1")
    system("umoci", "rm", "--image", f"{layout}:buffered")
    manager.run("image", "push", f"{layout}-buffered", image := "cluster.local/buffered:1")
    command = 'echo "[$PYTHONUNBUFFERED]"'

    assert finish(manager, command=command)[1] == "[1]\n"
    assert finish(manager, command=command, env={"PYTHONUNBUFFERED": ""})[1] == "[]\n"
    assert finish(manager, command=command, image=image)[1] == "[]\n"


@pytest.mark.parametrize(
    ("script", "stop", "printed"),
    [
        pytest.param("{child}; echo next", {}, "child", id="a shell starts no further command"),
        pytest.param("trap : TERM; {child}; echo next", {}, "child next", id="a shell with a trap"),
        pytest.param("trap 'sleep 1; echo main; exit' TERM; {child} & wait", {"scope": "main"}, "main", id="main"),
    ],
)
def test_the_stop_scope_holds_in_a_container(manager, script, stop, printed):
    child = """sh -c 'trap "sleep 0.2; echo child; exit" TERM; sleep 600 & wait'"""

    task, found = finish(manager, command=script.format(child=child), timeout="3s", stop={"grace": "10m"} | stop)

    assert (task.reason, found.split()) == ("timed out", printed.split())


def test_a_containers_usage_leaves_out_runc_and_survives_a_kill(manager):
    hold = "held=$(head -c 20000000 /dev/zero | tr '\\0' x)"
    spin = "until [ $(cut -d' ' -f14 /proc/$$/stat) -ge 30 ]; do for i in $(seq 20000); do :; done; done"

    small, _ = finish(manager, command=["sleep", "0.2"])
    command = f"trap '' TERM; {hold}; {spin}; echo done; sleep 600"
    apply(manager, {"name": "spinner", "image": IMAGE, "command": command, "stop": {"grace": 0}})
    with manager.connect() as client:
        (task,) = eventually(lambda: client.jobs.tasks("spinner", running=True))
        assert next(client.jobs.output(task.id, follow=True)) == b"done\n"
        client.jobs.stop("spinner")
        (killed,) = client.jobs.results("spinner")

    assert 0 < small.peak_memory < 6 * 2**20
    assert killed.exit_code == 137
    assert killed.cpu_seconds >= 0.3
    assert 20_000_000 < killed.peak_memory < 100_000_000
