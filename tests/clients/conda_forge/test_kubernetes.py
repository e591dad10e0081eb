"""kube-apiserver, which uses transactions, leases, paged reads of one revision, watches and progress requests."""

import json
import secrets

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.system.harness import eventually

_CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
_PAGE = 10


class ApiServer:
    def __init__(self, programs, installed, urls, *options):
        self._programs, self._installed, self._token = programs, installed, secrets.token_hex(16)
        (programs.home / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        key = ec.generate_private_key(ec.SECP256R1())
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        (programs.home / "accounts.key").write_bytes(key.private_bytes(*form))
        self.program = programs.start(
            "kube-apiserver",
            installed / "kube-apiserver",
            f"--etcd-servers={','.join(urls)}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://127.0.0.1:6443",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=192.0.2.0/24",
            *options,
        )
        self.program.until(lambda: self.serves("/readyz") and self.serves("/api/v1/namespaces/default"), timeout=180)

    def kubectl(self, *args, **options):
        return self._programs.run(*self._kubectl(), *args, **options)

    def serves(self, path):
        return self.kubectl("get", "--raw", path, code=None).returncode == 0

    def get(self, path):
        return json.loads(self.kubectl("get", "--raw", path).stdout)

    def watch(self, path):
        return self._programs.start("watch", *self._kubectl(), "get", "--raw", path)

    def create(self, *names):
        metadata = [{"name": name} for name in names]
        objects = [json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": each}) for each in metadata]
        self.kubectl("create", "--validate=false", "--filename=-", input="\n".join(objects))

    def _kubectl(self):
        login = "--certificate-authority=certificates/apiserver.crt", f"--token={self._token}"
        return self._installed / "kubectl", "--server=https://127.0.0.1:6443", *login


def names(page):
    return [item["metadata"]["name"] for item in page["items"]]


@pytest.mark.parametrize("cache", ["true", "false"], ids=["with its watch cache", "without its watch cache"])
def test_kube_apiserver_pages_a_list_and_watches_through_kills_of_the_leader(installed, programs, managers, cache):
    """With the cache, a list waits for a watch's progress. Without it, each page is a read of a past revision."""
    server = ApiServer(programs, installed, managers.urls, f"--watch-cache={cache}")
    original = [f"map-{number:02}" for number in range(4 * _PAGE)]
    server.create(*original)
    page = server.get(f"{_CONFIG_MAPS}?limit={_PAGE}")
    assert page["metadata"]["remainingItemCount"] == 3 * _PAGE
    watch = server.watch(f"{_CONFIG_MAPS}?watch=true&resourceVersion={page['metadata']['resourceVersion']}")
    listed, expected = names(page), []

    for number in managers.leader_kills():
        managers.leader_url()
        eventually(lambda: server.serves("/readyz/etcd"))
        added, changed, deleted = f"new-{number}", original[number], original[-1 - number]
        server.create(added)
        server.kubectl("label", "configmap", changed, "changed=yes")
        server.kubectl("delete", "configmap", deleted, "--wait=false")
        expected += [("ADDED", added), ("MODIFIED", changed), ("DELETED", deleted)]
        watch.await_lines(len(expected))
        page = server.get(f"{_CONFIG_MAPS}?limit={_PAGE}&continue={page['metadata']['continue']}")
        listed += names(page)

    assert listed == original, "the pages are not of one revision"
    assert "continue" not in page["metadata"]
    events = map(json.loads, watch.lines())
    assert [(event["type"], event["object"]["metadata"]["name"]) for event in events] == expected

    # This write is to another kind, so the cache of config maps learns of its revision only from a progress notice.
    server.kubectl("create", "namespace", "elsewhere")
    assert names(server.get(_CONFIG_MAPS)) == [*original[:-3], "new-0", "new-1", "new-2"]
    if cache == "true":
        metrics = server.kubectl("get", "--raw", "/metrics").stdout.splitlines()
        reads = [line for line in metrics if line.startswith("apiserver_watch_cache_consistent_read_total{")]
        reads = [line for line in reads if 'resource="configmaps"' in line]
        assert reads, "no list was served from the cache"
        assert [line for line in reads if 'fallback="true"' in line] == []
