import re

import pytest

import statemachine as sm
from statemachine.client.jobspec import file as job_file
from statemachine.model.jobs.spec import HealthSpec, PortSpec, Service, UpdateSpec

HEAD = "name: web\nkind: service\ncommand: serve\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "web.yaml").write_text(text)
        return job_file.read(tmp_path / "web.yaml")[0].spec

    return read


def test_a_service_is_read_whole(read):
    spec = read(
        HEAD
        + "replicas: 3\nports: {http: {target: 8000, publish: 8080}, admin: }\nhealth: {http: /healthz, port: http}\n"
        "update: {parallelism: 2, order: stop-first, timeout: 1m, on_failure: pause}\n"
    )

    ports, update = (PortSpec("admin"), PortSpec("http", 8000)), UpdateSpec(2, "stop-first", 60, "pause")
    assert (spec.slots, spec.service) == (3, Service(ports, ((8080, "http"),), HealthSpec("http", "/healthz"), update))


@pytest.mark.parametrize("resources", ["{gpus: 1}", "{custom: {licence: 1}}"])
def test_a_service_with_devices_is_updated_stop_first_unless_it_says_otherwise(read, resources):
    text = f"{HEAD}resources: {resources}\n"

    assert read(text).service.update.order == "stop-first"
    assert read(text + "update: {order: start-first}").service.update.order == "start-first"


@pytest.mark.parametrize(
    "text",
    [
        "ports: {db: {}}\nhealth: {tcp: db}",
        "ports: {db: {}}\nhealth: {tcp: true}",
        "ports: {db: {}, other: {}}\nhealth: {tcp: true, port: db}",
        "ports: {db: {}}\nhealth: {port: db}",
        "ports: {db: {publish: 5432}}",
    ],
)
def test_a_tcp_check_can_be_asked_for_in_each_of_these_ways(read, text):
    assert read(HEAD + text).service.health == HealthSpec("db")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("health: {http: /, port: htp}\nports: {http: {}}", "unknown port, 'htp'. Its ports are http"),
        ("health: {tcp: db}", "unknown port, 'db'. It has no `ports`"),
        ("health: {http: /}\nports: {a: {}, b: {}}", "needs a `port`"),
        ("health: {http: healthz}\nports: {a: {}}", "takes a path"),
        ("health: {http: /, command: 'true'}\nports: {a: {}}", "one of `http`, `tcp` and `command`"),
        ("completions: 3", "`completions` is only for batch jobs"),
        ("schedule: '@daily'", "`schedule` is only for batch jobs"),
        ("replicas: 2\nmode: global", "a global service's replicas are its nodes"),
        ("replicas: 1001", "from 0 to 1,000 replicas"),
        ("ports: {a: {publish: 70000}}", "from 1 to 65535"),
        ("ports: {a: {publish: 80}, b: {publish: 80}}", "port 80 is published twice"),
        ("ports: {a-b: {}, a_b: {}}", "two ports would be in RAFTCTL_PORT_A_B"),
        ("update: {order: random}", "takes start-first or stop-first"),
        ("stop: {scope: group}", "takes all or main"),
    ],
)
def test_a_mistake_in_a_service_is_named_with_its_line(read, text, cause):
    with pytest.raises(sm.Invalid, match=rf"web\.yaml, line 4: .*{re.escape(cause)}"):
        read(HEAD + text)


def test_a_services_field_in_a_batch_job_says_what_is_missing(read):
    with pytest.raises(sm.Invalid, match=r"line 3: `replicas` is only for services\. Add `kind: service`"):
        read("name: web\ncommand: serve\nreplicas: 3")
