"""The HTTP API's nouns, against real managers."""

import collections
import io
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from tests.system.harness import eventually
from tests.system.http.client import Api, new_token

pytestmark = pytest.mark.thorough


def test_a_key_is_its_raw_value_with_its_revision_as_the_etag(api, manager, name):
    path = f"/v1/kv/{name}//a%2F%FF%20/"
    etag = api.put(path, content=b"\0<b>", headers={"If-None-Match": "*"}).raise_for_status().headers["ETag"]

    with manager.connect() as cluster:
        entry = cluster.kv.get(f"{name}//a/\udcff /")
    found = api.get(path)
    assert (found.content, found.headers["ETag"], etag) == (entry.value, f'"{entry.revision}"', f'"{entry.revision}"')
    assert api.refusal("PUT", path, headers={"If-None-Match": "*"}) == (412, "revision_mismatch")
    assert api.refusal("DELETE", path, headers={"If-Match": '"1"'}) == (412, "revision_mismatch")
    assert api.refusal("PUT", path + "?if_revision=1") == (400, "invalid")
    assert "key_base64" in api.ok("DELETE", path, headers={"If-Match": etag})
    assert api.refusal("GET", path) == (404, "not_found")


def test_a_list_of_keys_is_paged_by_count_and_by_size(api, name):
    for key in "a", "b%FF", "c&d", "e":
        api.ok("PUT", f"/v1/kv/{name}/{key}", content=bytes(700_000))

    by_count = list(api.pages(f"/v1/kv?prefix={name}/&keys_only=true&reverse=true&limit=1"))
    by_size = list(api.pages(f"/v1/kv?prefix={name}/"))

    assert [entry["key"].partition("/")[2] for (entry,) in by_count] == ["e", "c&d", "b\\xff", "a"]
    assert (len(by_size) > 1, sum(map(len, by_size))) == (True, 4)
    assert api.ok("DELETE", f"/v1/kv?prefix={name}/") == {"deleted": 4}


def test_a_stream_of_keys_resumes_after_any_event(api, name):
    api.ok("PUT", f"/v1/kv/{name}/old", content=b"1")
    with api.events(f"/v1/kv?prefix={name}/") as events:
        entry, synced = islice(events, 2)
        api.ok("POST", "/v1/transactions", json={"writes": {f"{name}/{key}": "eA==" for key in "abc"}})
        api.ok("DELETE", f"/v1/kv?prefix={name}/")
        changes = list(islice(events, 7))

    assert (entry.data["value"], entry.id, synced.name) == ("MQ==", None, "synced")
    for done, last in enumerate([synced, *changes[:-1]]):
        with api.events(f"/v1/kv?prefix={name}/", last.id) as events:
            assert list(islice(events, 7 - done)) == changes[done:]


def test_a_job_has_paged_tasks_logs_results_and_files(api):
    job = api.run_job(
        each=["a", "b", "c"], command='echo "$RAFTCTL_ITEM" | tee o.html; echo x >not', outputs=["*.html"]
    )

    tasks = [task for page in api.pages(f"/v1/jobs/{job}/tasks?limit=2") for task in page]
    (file,) = api.ok("GET", f"/v1/tasks/{tasks[1]['id']}/files")
    with tarfile.open(fileobj=io.BytesIO(api.get(f"/v1/jobs/{job}/files").content)) as archive:
        archived = {member.name: archive.extractfile(member).read() for member in archive}
    as_json = {"Accept": "application/json"}

    assert [task["item"] for task in tasks] == ["a", "b", "c"]
    assert api.get(f"/v1/jobs/{job}/logs").text == "a\nb\nc\n"
    assert api.ok("GET", f"/v1/jobs/{job}/logs?slot=2", headers=as_json) == [{"slot": 2, "stdout": "c\n"}]
    assert api.ok("GET", f"/v1/tasks/{tasks[0]['id']}/logs", headers=as_json) == {"id": tasks[0]["id"], "stdout": "a\n"}
    assert (file["path"], file["size"], api.get(file["url"]).text) == ("o.html", 2, "b\n")
    assert api.refusal("GET", f"/v1/tasks/{tasks[1]['id']}/files/not") == (404, "no_such_file")
    assert archived == {"0/o.html": b"a\n", "1/o.html": b"b\n", "2/o.html": b"c\n"}
    for path in file["url"], f"/v1/jobs/{job}/logs":
        headers = api.get(path).headers
        assert headers["Content-Disposition"].startswith("attachment") and "html" not in headers["Content-Type"]
        assert headers["X-Content-Type-Options"] == "nosniff"
    results = [task for page in api.pages(f"/v1/jobs/{job}/results?limit=2") for task in page]
    with api.events(f"/v1/jobs/{job}/results", "1.1") as events:
        assert [event.data for event in events] == [*results[1:], {}]
    assert api.ok("DELETE", f"/v1/jobs/{job}") == {"name": job}


def test_a_download_that_turns_out_to_be_incomplete_fails(api, manager):
    job = api.run_job(command="echo a >a; ln -s a link", outputs=["*"])
    later = api.run_job(each=["touch a", "ln -s a link"], concurrency=1, command="$RAFTCTL_ITEM", outputs=["*"])

    assert api.refusal("GET", f"/v1/jobs/{job}/files") == (410, "output_missing")
    with pytest.raises(httpx.RemoteProtocolError):
        api.get(f"/v1/jobs/{later}/files")
    assert "reports a fault" not in manager.log()


def test_a_services_stream_has_the_output_of_each_task_however_short(api, name, tmp_path):
    command = f"echo begun; until test -e {tmp_path}/go; do sleep 0.05; done; echo >>{tmp_path}/runs; exit 1"
    api.ok("POST", "/v1/jobs", json={"name": name, "kind": "service", "replicas": 4, "command": command})
    texts = collections.defaultdict(str)

    def have_all_failed_twice():
        tasks = api.ok("GET", f"/v1/jobs/{name}/tasks")
        return len({task["slot"] for task in tasks if task["attempt"] > 1 and task["state"] == "failed"}) == 4

    with api.events(f"/v1/jobs/{name}/logs") as events:
        first = next(events)
        (tmp_path / "go").touch()
        eventually(have_all_failed_twice)
        api.ok("POST", f"/v1/jobs/{name}/stop")
        for event in first, *events:
            if event.name == "output":
                texts[event.data["task"]] += event.data["text"]

    assert set(texts.values()) == {"begun\n"}
    assert len(texts) >= (tmp_path / "runs").read_text().count("\n") >= 8


@pytest.mark.parametrize("noun", ["tasks", "jobs"])
def test_a_stream_of_output_resumes_even_inside_a_character(api, name, tmp_path, noun):
    command = rf"printf 'one \342\202'; while ! test -e {tmp_path}/go; do sleep 0.05; done; printf '\254 two'"
    api.ok("POST", "/v1/jobs", json={"name": name, "command": command})
    (task,) = eventually(lambda: api.ok("GET", f"/v1/jobs/{name}/tasks"))
    path = f"/v1/{noun}/{task['id'] if noun == 'tasks' else name}/logs"

    with api.events(path) as events:
        first = next(events)
    (tmp_path / "go").touch()
    with api.events(path, first.id) as events:
        *rest, end = events

    assert (first.data["text"], "".join(event.data["text"] for event in rest), end.name) == ("one ", "€ two", "end")


def test_a_service_is_applied_scaled_and_exported_without_its_webhook(api, name):
    text = f"{{name: {name}, kind: service, command: sleep 600, notify: [webhook: 'http://127.0.0.1:9/hush']}}"

    assert api.ok("POST", "/v1/plan", content=text)["changed"]
    assert api.ok("POST", "/v1/apply", content=text)["jobs"][0]["action"] == "create"
    assert not api.ok("POST", "/v1/apply", content=text)["changed"]
    assert api.ok("POST", f"/v1/jobs/{name}/scale", json={"replicas": 2})["slots"] == 2
    assert "hush" not in str([api.ok("GET", f"/v1/jobs/{name}/export"), api.ok("POST", "/v1/plan", content=text)])
    assert name in [job["name"] for page in api.pages("/v1/jobs?active=true&limit=1") for job in page]
    assert api.refusal("DELETE", f"/v1/jobs/{name}")[0] == 409
    api.ok("POST", f"/v1/jobs/{name}/stop")


def test_a_job_cannot_ship_the_servers_files(api, name):
    assert api.refusal("POST", "/v1/jobs", json={"name": name, "command": "true", "files": [__file__]})[0] == 400


def test_nodes_and_disks_are_changed_and_leave_events_that_resume(api, name):
    assert [node["name"] for (node,) in api.pages("/v1/nodes?limit=1")] == ["n1", "n2"]
    assert api.ok("PATCH", "/v1/nodes/n1/labels", json={name: "yes"})["labels"][name] == "yes"
    last = [event for page in api.pages("/v1/events?limit=3") for event in page][-1]

    assert api.ok("POST", "/v1/disks", json={"name": name})["disk"]["node"] == "n2"
    assert api.ok("POST", f"/v1/disks/{name}/move", json={"node": "n1"})["node"] == "n1"
    assert api.ok("DELETE", f"/v1/disks/{name}") == {"name": name}

    with api.events("/v1/events", str(last["number"])) as events:
        assert next(events).id == str(last["number"] + 1)
    assert api.refusal("POST", "/v1/nodes/n1/cordon", json={"typo": 1}) == (400, "invalid")
    assert api.refusal("GET", "/v1/nodes/nobody") == (404, "not_found")


def test_a_lock_is_waited_for_fences_writes_and_is_released_with_its_session(api, name):
    path = f"/v1/locks/{name}/x"
    first = api.ok("POST", path, json={"ttl": "1m"})
    assert api.refusal("POST", path) == (409, "lock_not_free")
    assert api.refusal("POST", path, json={"timeout": 0.1}) == (409, "lock_not_granted")
    api.ok("PUT", f"/v1/kv/{name}?if_held={first['held']}&session={first['session']}")

    with ThreadPoolExecutor() as pool, api.events(path) as states:
        waiting = pool.submit(api.ok, "POST", path, json={"timeout": "1m"})
        next(state for state in states if state.data["waiters"])
        api.ok("DELETE", f"/v1/sessions/{first['session']}")

    assert waiting.result()["token"] > first["token"]
    assert api.refusal("PUT", f"/v1/kv/{name}?if_held={first['held']}")[0] == 409
    assert api.refusal("GET", f"/v1/kv/{name}")[0] == 404
    assert api.refusal("POST", f"/v1/sessions/{first['session']}/renew") == (404, "session_expired")


def test_the_gateway_checks_roles_and_prefixes(manager, name):
    once = {"Idempotency-Key": name}
    with (
        Api.of(manager, new_token(manager, "reader")[1]) as reader,
        Api.of(manager, new_token(manager, "writer")[1]) as writer,
        Api.of(manager, new_token(manager, "writer", prefixes=[f"{name}/"])[1]) as confined,
    ):
        assert reader.ok("GET", "/v1/whoami")["role"] == "reader"
        assert reader.refusal("PUT", f"/v1/kv/{name}") == (403, "denied")
        assert writer.refusal("POST", "/v1/jobs", json={"name": name, "command": "true"}, headers=once)[0] == 403
        assert confined.refusal("PUT", "/v1/kv/other") == (403, "outside_prefixes")
        assert confined.refusal("GET", "/v1/jobs")[0] == 403
        written = confined.ok("PUT", f"/v1/kv/{name}/a", headers=once)
        assert confined.ok("PUT", f"/v1/kv/{name}/a", headers=once) == written
        assert [entry["key"] for entry in confined.ok("GET", "/v1/kv")] == [f"{name}/a"]
