"""Images with unusual settings, and registries that are busy, down or particular about passwords."""

import base64
import contextlib
import http.server
import json
import shutil
import threading
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.statemachine.client.oci.test_archive import describe, encode, place
from tests.system.containers.rigs import IMAGE, Hosts, fill_registry, finish, inside, push_variant
from tests.system.faults.host import system
from tests.system.harness import Cluster, eventually
from tests.system.services.rigs import apply

pytestmark = pytest.mark.thorough

KEY_FILE = '{\n\t"type": "service_account",\n\t"key": "a:b"\n}'


@pytest.fixture(scope="module")
def node(tmp_path_factory, layout):
    with Cluster(tmp_path_factory.mktemp("images")) as made, contextlib.closing(Hosts(made)) as hosts:
        fill_registry(manager := hosts.add("--node-ttl", "2m"), layout)
        yield manager


class MockRegistry(http.server.BaseHTTPRequestHandler):
    """Serves the layout's image under any name. Its server's `failures` map a part of a path to a status."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        basic = "Basic " + base64.b64encode(f"ada:{server.password}".encode()).decode()
        sent = self.headers["Authorization"]
        if status := next((status for part, status in server.failures.items() if part in url.path), None):
            return self.answer(status)
        if url.path == "/token":
            is_right = parse_qs(url.query).get("scope") == ["repository:box:pull"] and (
                sent == basic or not server.password
            )
            return self.answer(200, b'{"token": "granted"}') if is_right else self.answer(401)
        if sent != ("Bearer granted" if server.realm else basic):
            challenge = f'Bearer realm="{server.realm}",service="mock"' if server.realm else 'Basic realm="mock"'
            return self.answer(401, **{"WWW-Authenticate": challenge})
        [top] = json.loads((server.layout / "index.json").read_text())["manifests"]
        digest = name if (name := url.path.rpartition("/")[2]).startswith("sha256:") else top["digest"]
        headers = {"Content-Type": top["mediaType"], "Docker-Content-Digest": digest}
        return self.answer(200, (server.layout / "blobs" / digest.replace(":", "/")).read_bytes(), **headers)

    do_HEAD = do_GET

    def do_POST(self):
        self.answer(self.server.failures.get("/token", 404))

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture
def mock(node, layout):
    with inside(node):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockRegistry)
    server.host = f"127.0.0.1:{server.server_port}"
    server.layout, server.failures, server.password, server.realm = layout, {}, "", f"http://{server.host}/token"
    node.run("registry", "login", server.host, "--plain-http")
    threading.Thread(target=server.serve_forever).start()
    with server:
        yield server
        server.shutdown()


def test_an_entry_point_of_one_empty_string_is_no_entry_point(node, layout):
    image = push_variant(node, layout, "entrypoint=", "cmd=echo", "cmd=own")

    assert finish(node, image=image)[1] == "own\n"
    assert finish(node, image=image, args=["echo", "given"])[1] == "given\n"


@pytest.mark.parametrize(("setting", "folder"), [("srv/new", "/srv/new"), ("../srv/./", "/srv")])
def test_a_relative_working_directory_starts_at_the_root(node, layout, setting, folder):
    image = push_variant(node, layout, f"workingdir={setting}")

    assert finish(node, image=image, command=["pwd"])[1] == f"{folder}\n"


def test_a_container_has_the_variables_that_docker_gives_it(node, layout):
    task, printed = finish(node, command=["env"])

    assert f"HOSTNAME={task.id[:12]}" in printed.splitlines()


@pytest.mark.parametrize(("name", "number"), [("SIGRTMIN+3", 37), ("rtmin", 34), ("RTMAX-1", 63), ("SIGPWR", 30)])
def test_a_container_is_stopped_with_any_signal_that_its_image_names(node, layout, name, number):
    image = push_variant(node, layout, f"stopsignal={name}")
    script = f"trap 'sleep 0.3; echo stopped; exit' {number}; echo ready; sleep 600 & wait"
    apply(node, {"name": (job := f"signal-{number}"), "image": image, "command": script, "stop": {"grace": "3s"}})
    eventually(lambda: "ready" in node.run("job", "logs", job, code=None).stdout)

    node.run("job", "stop", job)

    assert "stopped" in node.run("job", "logs", job).stdout


def test_a_stop_signal_that_does_not_exist_is_reported(node, layout):
    task, _ = finish(node, image=push_variant(node, layout, "stopsignal=SIGRTMIN+99"))

    assert task.state == "succeeded" and "SIGRTMIN+99" in node.run("task", "inspect", task.id).stdout


def test_a_two_platform_docker_archive_runs_although_its_manifest_json_names_the_other(node, layout, tmp_path):

    saved = shutil.copytree(layout, tmp_path / "saved")
    system("umoci", "config", "--image", f"{saved}:1", "--tag", "other", "--architecture", "s390x")
    own, other = json.loads((saved / "index.json").read_text())["manifests"]

    def path_of(descriptor):
        return f"blobs/{descriptor['digest'].replace(':', '/')}"

    def read(descriptor):
        return json.loads((saved / path_of(descriptor)).read_text())

    platforms = [{"os": "linux", "architecture": read(read(each)["config"])["architecture"]} for each in (own, other)]
    listed = [each | {"platform": platform} for each, platform in zip((own, other), platforms, strict=True)]
    (saved / place(index := encode({"schemaVersion": 2, "manifests": listed}))).write_bytes(index)
    top = describe("application/vnd.oci.image.index.v1+json", index)
    (saved / "index.json").write_bytes(encode({"schemaVersion": 2, "manifests": [top]}))
    entry = {"Config": path_of(read(other)["config"]), "Layers": list(map(path_of, read(other)["layers"]))}
    (saved / "manifest.json").write_bytes(encode([entry]))

    pushed = node.run("image", "push", saved, image := "cluster.local/both:1")

    assert finish(node, image=image)[1] == "entry default\n"
    assert all(f"linux/{each['architecture']}" in pushed.stdout + pushed.stderr for each in platforms)
    assert {each["name"]: len(each["platforms"]) for each in node.json("image", "ls")}.items() >= {
        (image, 2),
        (IMAGE, 1),
    }


def test_a_node_runs_its_copy_while_a_registry_is_busy_or_its_token_server_is_down(node, mock):
    image, ran = f"{mock.host}/box:{'long' * 32}", {}
    assert finish(node, image=image)[1] == "entry default\n"

    for part, status in (("/manifests", 429), ("/manifests", 522), ("/token", 429), ("/token", 503)):
        mock.failures = {part: status}
        ran[part, status] = finish(node, image=image)[0].state == "succeeded"
    mock.failures, mock.realm = {}, "http://127.0.0.1:1/token"
    task, printed = finish(node, image=image)

    assert (ran, printed) == (dict.fromkeys(ran, True), "entry default\n")
    assert "earlier copy" in node.run("task", "inspect", task.id).stdout


def test_a_node_does_not_run_its_copy_of_an_image_that_the_registry_refuses(node, mock):
    finish(node, image=(image := f"{mock.host}/box:429"))

    for part, status in (("/manifests", 403), ("/manifests", 404), ("/token", 401)):
        mock.failures = {part: status}
        assert finish(node, image=image)[0].state == "failed"


@pytest.mark.parametrize("has_token_server", [True, False])
def test_a_password_may_have_several_lines(node, mock, has_token_server):
    mock.password, mock.realm = KEY_FILE, mock.realm if has_token_server else None
    image, login = f"{mock.host}/box:1", ("registry", "login", mock.host, "--plain-http", "--username", "ada")
    node.run(*login, input="wrong\nlines\n")
    assert "401" in finish(node, image=image)[0].reason

    node.run(*login, input=f"{KEY_FILE}\n")

    assert finish(node, image=image)[1] == "entry default\n"
    mock.failures = {"/": 503}
    assert finish(node, image=image)[1] == "entry default\n"


def test_a_token_server_cannot_be_a_file_of_the_node(node, mock, tmp_path):
    (tmp_path / "token").write_text('{"token": "granted"}')
    mock.password, mock.realm = KEY_FILE, (tmp_path / "token").as_uri()
    node.run("registry", "login", mock.host, "--plain-http", "--username", "ada", input=KEY_FILE)

    assert "token server" in finish(node, image=f"{mock.host}/box:1")[0].reason


def test_a_node_whose_only_resolver_is_on_loopback_says_so(cluster, hosts, layout, tmp_path):
    (settings := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\nsearch example.test\n")
    hide = "for f in /etc/resolv.conf /run/*/*resolv.conf /run/*/*/resolv.conf; do"
    script = f'{hide} [ ! -f "$f" ] || mount --bind {settings} "$f"; done; exec "$@"'
    fill_registry(manager := hosts.add(through=("unshare", "--mount", "sh", "-c", script, "sh")), layout)

    task, _ = finish(manager)

    assert "name server" in manager.run("task", "inspect", task.id).stdout
    assert "name server" in manager.check("containers").detail
    settings.write_text("nameserver 127.0.0.1\nnameserver 192.0.2.53\n")
    task, printed = finish(manager, command=["cat", "/etc/resolv.conf"])
    assert printed == "nameserver 192.0.2.53\n" and "name server" not in manager.check("containers").detail
