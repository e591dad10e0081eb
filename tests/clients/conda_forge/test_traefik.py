"""Traefik, which reads its routes from a prefix and watches it."""

import sys

_ADDRESS = "127.0.0.1:8000"


def test_traefik_follows_its_routes_through_kills_of_the_leader(installed, programs, managers):
    def route(name):
        return f"traefik/http/routers/{name}"

    def add_route(name):
        with managers.cluster.leader().connect() as client:
            client.kv.put(f"{route(name)}/service", b"files")
            client.kv.put(f"{route(name)}/rule", f"Host(`{name}.test`)".encode())

    def fetch(name):
        return programs.run("curl", "--silent", "--header", f"Host: {name}.test", f"{_ADDRESS}/page", code=None).stdout

    (programs.home / "page").write_text("hello")
    programs.start("backend", sys.executable, "-m", "http.server", "--bind=127.0.0.1", "8001")
    with managers.cluster.leader().connect() as client:
        client.kv.put("traefik/http/services/files/loadbalancer/servers/0/url", b"http://127.0.0.1:8001")
    add_route("first")
    traefik = programs.start(
        "traefik",
        installed / "traefik",
        f"--providers.etcd.endpoints={','.join(url.removeprefix('http://') for url in managers.urls)}",
        f"--entrypoints.web.address={_ADDRESS}",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    )
    traefik.until(lambda: fetch("first") == "hello")

    for number in managers.leader_kills():
        name = f"round-{number}"
        assert "404" in fetch(name)
        add_route(name)
        traefik.until(lambda name=name: fetch(name) == "hello")

    with managers.cluster.leader().connect() as client:
        client.kv.delete_prefix(f"{route('first')}/")
    traefik.until(lambda: "404" in fetch("first"))
