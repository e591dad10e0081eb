"""What users of Docker Compose write by habit, and the suggestions for unknown fields."""

import io

import jsonschema
import pytest
from ruamel.yaml import YAML

import statemachine as sm
from statemachine.client.jobspec import file as job_file

HEAD = "name: a\ncommand: [serve]\n"
SERVICE = "kind: service\n"
EDITOR = jsonschema.Draft202012Validator(job_file.schema())


def read(text):
    return [packed.spec for packed in job_file.read(io.BytesIO(text.encode()))]


def refusal(text):
    with pytest.raises(sm.Invalid) as raised:
        read(text)
    return str(raised.value)


def fits_schema(text):
    return all(EDITOR.is_valid(document) for document in YAML(typ="safe", pure=True).load_all(text))


@pytest.mark.parametrize(
    ("habit", "own"),
    [
        ("x-owner: {team: [data]}", ""),
        ("resources: {x-why: measured, cpu: 2}", "resources: {cpu: 2}"),
        ("sidecars: [{name: s, command: c, x-note: 1}]", "sidecars: [{name: s, command: c}]"),
        ("x-env: &env {A: 1}\nenvironment: {<<: *env, B: no}", "env: {A: 1, B: no}"),
        ('version: "3.8"', ""),
        ("environment: [A=1, B=x=y, C=, D=5$]", 'env: {A: 1, B: x=y, C: "", D: 5$}'),
        ("env: [A=$HOME]", "env: {A: $HOME}"),
        ("depends_on: {b: {condition: service_completed_successfully}}", "after: [b]"),
        ("stop_grace_period: 1m30s\nstop_signal: SIGINT", "stop: {grace: 90, signal: INT}"),
        ("stop_grace_period: 1m\nstop: {signal: INT}", "stop: {grace: 60, signal: INT}"),
        ("mem_limit: 512m\ncpus: '0.5'\npids_limit: 9", "resources: {memory: 512MiB, cpu: 0.5, processes: 9}"),
        ("mem_limit: 1.5GB", "resources: {memory: 1536MiB}"),
        ("mem_limit: 1000000b", "resources: {memory: 1000000}"),
        ("cpus: 0.000\npids_limit: -1", ""),
        ("restart: unless-stopped\nscale: 3", SERVICE + "replicas: 3"),
        (SERVICE + "restart: always", SERVICE),
        ('restart: "no"', ""),
        ("restart: on-failure:3", "retries: 3"),
        (
            SERVICE + "deploy: {replicas: 2, x-a: 1, resources: {limits: {cpus: '2', memory: 50M}}}",
            SERVICE + "replicas: 2\nresources: {cpu: 2, memory: 50MiB}",
        ),
        (
            SERVICE + "healthcheck: {test: [CMD, ping, -q], interval: 5s, retries: 5}",
            SERVICE + "health: {command: [ping, -q], interval: 5, timeout: 30, failures: 5}",
        ),
        (
            SERVICE + "healthcheck: {test: [CMD-SHELL, a || b], timeout: 1s}",
            SERVICE + "health: {command: a || b, interval: 30, timeout: 1}",
        ),
    ],
)
def test_what_has_one_meaning_is_accepted_by_the_reader_and_the_schema(habit, own):
    assert read(HEAD + habit) == read(HEAD + own)
    assert fits_schema(HEAD + habit)


def test_jobs_share_settings_through_an_entry_that_holds_only_extensions():
    shared = "x-base: &base {command: c, stop: {signal: INT}, environment: [A=1]}"
    jobs = "- {<<: *base, name: a, stop_grace_period: 1m}\n- {<<: *base, name: b}\n"

    first, second = read(f"- {shared}\n{jobs}")

    assert [(spec.env, spec.stop_signal, spec.grace) for spec in (first, second)] == [
        ((("A", "1"),), "INT", 60),
        ((("A", "1"),), "INT", 10),
    ]
    assert fits_schema(f"- {shared}\n{jobs}")
    assert read(f"{shared}\n---\n{jobs}") == [first, second]
    assert "no job" in refusal(shared)


def test_a_name_that_the_user_chose_may_start_like_an_extension():
    [spec] = read(HEAD + SERVICE + "env: {x-a: 1}\nconstraints: {x-b: 2}\nports: {x-c: {}}")

    assert (spec.env, spec.constraints, spec.service.ports[0].name) == ((("x-a", "1"),), (("x-b", "2"),), "x-c")


@pytest.mark.parametrize(
    ("habit", "named"),
    [
        ("services: {web: {image: nginx}}", "`kind: service`"),
        ("env_file: .env", "`secrets`"),
        ("environment: [TOKEN]", "NAME=value"),
        ("environment: {TOKEN: }", "TOKEN"),
        ("depends_on: [db]", "`after: [NAME]`"),
        ("depends_on: {db: {condition: service_healthy}}", "`after: [NAME]`"),
        ("entrypoint: /start", "`command`"),
        ("volumes: [data:/data]", "`disks: "),
        ('ports: ["8080:80"]', "publish: 8080"),
        ("secrets: [token]", "VARIABLE"),
        ("restart: on-failure", "`retries: N`"),
        ("version: v7", "`x-version`"),
        ("deploy: {placement: {}}", "`constraints: "),
        ("deploy: {endpoint_mode: vip}", "`deploy.endpoint_mode`"),
        ("healthcheck: {test: t, start_period: 5s}", "`update.timeout`"),
    ],
)
def test_what_means_something_else_here_is_refused_with_the_way_to_write_it(habit, named):
    message = refusal(HEAD + habit)

    assert ", line 3: " in message and named in message
    assert not fits_schema(HEAD + habit)


@pytest.mark.parametrize(
    ("habit", "line", "named"),
    [
        ("environment:\n  - A=1\n  - B=hunter2${HOME}", 5, "`env`"),
        ("environment: {B: hunter2$$}", 3, "`env`"),
        ("env:\n  - hunter2", 4, "NAME=value"),
        ("env: [A=1, A=2]", 3, "'A'"),
        ("healthcheck: {test: ping $$HOST}", 3, "`health.command`"),
        ("healthcheck: {test: [NONE]}", 3, "CMD-SHELL"),
        ("env: {A: 1}\nenvironment: {B: 2}", 4, "`env`"),
        ("kind: batch\nrestart: always", 4, "`kind`"),
        ("stop: {grace: 5}\nstop_grace_period: 1m", 4, "`stop.grace`"),
        ("stop: {signal: INT}\nstop_grace_period: soon", 4, "soon"),
    ],
)
def test_an_error_names_the_line_of_the_key_as_it_was_written(habit, line, named):
    message = refusal(HEAD + habit)

    assert f", line {line}: " in message and named in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("retrys", "retries"),
        ("timeuot", "timeout"),
        ("onLost", "on_lost"),
        ("enviroment", "env"),
        ("cron", "schedule"),
        ("needs", "after"),
        ("parallelism", "concurrency"),
        ("node", "constraints"),
        ("memory", "resources: {memory: ...}"),
        ("stop.grace", "stop: {grace: ...}"),
        *((typed, None) for typed in ("hostname", "privileged", "time", "profiles", "cap_add", "tmpfs", "interval")),
    ],
)
def test_an_unknown_field_gets_the_right_name_or_none(typed, meant):
    message = refusal(f'{HEAD}"{typed}": 1')

    assert message.partition("The nearest is ")[2] == (f"`{meant}`" if meant else "")


def test_a_keyword_may_have_any_case_and_an_empty_key_takes_composes_default():
    assert read(HEAD + "Restart: Always\nhealthcheck: {test: t, interval: }") == read(
        HEAD + SERVICE + "health: {command: t, interval: 30, timeout: 30}"
    )
