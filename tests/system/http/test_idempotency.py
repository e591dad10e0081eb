"""Idempotency keys, across managers and through the death of the leader."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import httpx
import pytest

from tests.system.harness import eventually
from tests.system.http.client import Api, new_token

pytestmark = pytest.mark.thorough


def test_a_repeat_at_another_manager_gets_the_first_response(http_cluster, api, admin_token, name):
    request = {"json": {"name": name, "command": "true"}, "headers": {"Idempotency-Key": name}}
    first = api.ok("POST", "/v1/jobs", **request)
    api.ok("GET", f"/v1/jobs/{name}/wait")

    with Api.of(http_cluster.nodes[0], admin_token) as other:
        repeat = other.post("/v1/jobs", **request)

    assert (repeat.json(), repeat.headers["Idempotent-Replayed"]) == (first, "true")
    assert api.ok("GET", f"/v1/jobs/{name}")["iteration"] == 1
    assert api.refusal("PUT", f"/v1/kv/{name}", headers=request["headers"]) == (422, "idempotency_key_reused")


def test_requests_with_a_key_take_effect_once_through_races_and_a_leader_kill(cluster):
    cluster.form(3, "--http", "http://127.0.0.1:0")
    leader, token, sums = cluster.leader(), new_token(cluster.nodes[0])[1], []
    urls = [node.check("http").detail for node in cluster.nodes]

    def count(first):
        """Add 1 under each of 60 keys. Three of these race, each beginning with another manager."""
        with contextlib.ExitStack() as stack:
            clients = cycle([stack.enter_context(Api(url, token)) for url in urls[first:] + urls[:first]])

            def attempt(key):
                with contextlib.suppress(httpx.TransportError):
                    response = next(clients).post("/v1/kv/n", json={}, headers={"Idempotency-Key": str(key)})
                    return response.status_code < 500 and response
                return None

            for key in range(1, 61):
                sums.append((key, eventually(lambda: attempt(key)).json()))  # noqa: B023

    with ThreadPoolExecutor() as pool:
        racing = pool.map(count, range(3))
        eventually(lambda: len(sums) > 10)
        leader.kill()
        list(racing)

    assert [(key, found) for key, found in sums if found != {"value": key}] == []
    with cluster.leader().connect() as client:
        assert client.kv.get("n").value == b"60"
