"""Rewrites the keys that people bring from Docker Compose into a job file's own fields.

A key is accepted only if it means the same here as in Compose. Any other key of Compose is refused, with the way to
write it. The rewritten nodes keep their lines, so that later errors name the right place.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from statemachine.client.jobspec.yaml import YamlError, YamlNode

Fields = Iterator[tuple[str, YamlNode]]
"""Values for a job's fields, each with its field's dotted name."""

_VERSION = r"[23](\.[0-9]+)?"
_RESTART = r"no|always|unless-stopped|on-failure:[0-9]+"
_SUCCEEDED = "service_completed_successfully"
_INTERPOLATION = re.compile(r"\$[${A-Za-z_]")
_HEALTH_DEFAULT = "30s"
"""Compose's default for both the interval and the timeout of a health check."""

_SERVICES = (
    "this is a Compose file, and raftctl would read its commands, ports and networks differently. "
    "Write the services as a list of jobs, each with `name` and `kind: service`"
)
_UPDATES = "Write `update: {parallelism: 1, order: start-first, on_failure: rollback}`"
_START_PERIOD = "A new task has `update.timeout` to become healthy, and is checked every `interval` from its start"
_RESERVATIONS = "A task reserves what it is limited to. Write `resources: {cpu: 0.5, memory: 512MiB}`"
_NETWORKS = "All containers share one network, and `uses: [db]` gives a task the `publish` ports of db"
_ADVICE = {
    "build": "Build the image first, upload it with `raftctl image push`, and name it in `image`",
    "configs": "Ship files with `files: [app.conf]`",
    "container_name": "A job is named by `name`",
    "entrypoint": "Write it as `command`, which replaces the image's entry point. `args` replaces only its arguments",
    "env_file": "Write the variables in `env`, which every reader of the job can see, and passwords in `secrets`",
    "expose": "Write `ports: {http: {target: 80}}`",
    "extends": "Share settings with a YAML anchor, and `<<: *anchor`",
    "labels": "Keep notes under a key that starts with `x-`. To choose nodes by their labels, write `constraints`",
    "logging": "Output is always kept, for `raftctl job logs`",
    "mem_reservation": _RESERVATIONS,
    "volumes": "Write `disks: [{name: data, mount: /data}]` for a volume, or ship a local folder with `files`",
    "working_dir": "Change the directory in the command, as in `command: cd /app && exec ./serve`",
    **dict.fromkeys(("networks", "network_mode", "links"), _NETWORKS),
    "deploy.placement": "Write `constraints: {zone: east}`",
    "deploy.resources.reservations": _RESERVATIONS,
    "deploy.restart_policy": "`kind: service` restarts a task whenever it ends, and `retries` retries a batch job's",
    **dict.fromkeys(("deploy.update_config", "deploy.rollback_config"), _UPDATES),
    **dict.fromkeys(("healthcheck.start_period", "healthcheck.start_interval"), _START_PERIOD),
    "healthcheck.disable": "Leave `healthcheck` out. An image's own health check is never run",
}
"""How to write each key of Compose that has no exact equivalent."""


def is_extension(key: str) -> bool:
    """Return whether a key is the file's own note, or a place for anchors, and so is ignored."""
    return key.lower().startswith("x-")


def holds_no_job(node: YamlNode) -> bool:
    """Return whether a document or list entry has nothing but `x-` keys."""
    return node.kind == "mapping" and bool(pairs := node.pairs()) and all(is_extension(key.text) for key, _ in pairs)


def rewrite(job: YamlNode) -> YamlNode:
    """Return a job's node with Compose's keys replaced by fields. Nodes are copied, as aliases may share them."""
    if job.kind != "mapping":
        return job
    own: list[YamlNode] = []
    rewritten: list[tuple[YamlNode, str, YamlNode]] = []
    for key, value in job.pairs():
        name = key.text.lower()
        if name == "services":
            raise YamlError(key.line, _SERVICES)
        if name in _KEYS or name in _ADVICE or name in _GROUPS:
            rewritten += ((key, field, new) for field, new in _fields(name, key, value))
        else:
            own += key, _list_as_mapping(name, value) if value.kind == "list" else value
    job = replace(job, children=own)
    for key, field, value in rewritten:
        job = _with_field(job, field.split("."), value, f"`{key.text}` sets `{field}`, which the job sets already")
    return job


def _fields(name: str, key: YamlNode, value: YamlNode) -> Fields:
    """Yield the fields that one key of Compose stands for. `name` is its dotted name."""
    if name in _ADVICE:
        raise YamlError(key.line, f"a job has no `{name}`. {_ADVICE[name]}")
    if name not in _KEYS and name not in _GROUPS:
        raise YamlError(key.line, f"a job has nothing like `{name[:80]}`")
    if value.is_null:
        return
    if name in _KEYS:
        yield from _KEYS[name][0](value)
        return
    if value.kind != "mapping":
        raise YamlError(value.line, f"`{name}` takes a mapping")
    parts = [(inner, part) for inner, part in value.pairs() if not (is_extension(inner.text) or part.is_null)]
    for inner, part in parts:
        yield from _fields(f"{name}.{inner.text.lower()}", inner, part)
    if name == "healthcheck":
        given = {inner.text.lower() for inner, _ in parts}
        if "test" not in given:
            raise YamlError(key.line, "`healthcheck` needs `test`, because an image's own health check is never run")
        for field in sorted({"interval", "timeout"} - given):
            yield f"health.{field}", _text(key, _HEALTH_DEFAULT)


def _with_field(mapping: YamlNode, path: list[str], value: YamlNode, conflict: str) -> YamlNode:
    """Return a copy of `mapping` with `value` at `path`. Raise `conflict` if another value is there."""
    if mapping.kind != "mapping":
        raise YamlError(value.line, conflict)
    name, *rest = path
    old = next((part for key, part in mapping.pairs() if key.text.lower() == name and not part.is_null), None)
    if rest:
        value = _with_field(old or YamlNode("mapping", value.line), rest, value, conflict)
    elif old and not (old.kind == value.kind == "text" and old.text == value.text):
        raise YamlError(value.line, conflict)
    others = [node for pair in mapping.pairs() if pair[0].text.lower() != name for node in pair]
    return replace(mapping, children=[*others, _text(value, name), value])


def _list_as_mapping(field: str, value: YamlNode) -> YamlNode:
    """Convert or refuse a list in a field where Compose takes one and a job takes a mapping."""
    if field == "ports":
        advice = 'Write "8080:80" as `ports: {http: {publish: 8080, target: 80}}`, which opens 8080 on every node'
        raise YamlError(value.line, f"`ports` takes a mapping, because each port has a name. {advice}")
    if field == "secrets":
        advice = "Write `secrets: {VARIABLE: secret-name}`"
        raise YamlError(value.line, f"`secrets` takes a mapping, because a secret arrives in a variable. {advice}")
    return _variables(field, value) if field == "env" else value


def _variables(field: str, entries: YamlNode) -> YamlNode:
    """Convert a list of NAME=value into a mapping. Errors leave the entry out, because it may hold a password."""
    children: list[YamlNode] = []
    for entry in entries.children:
        name, equals, value = entry.text.partition("=")
        if not equals:
            advice = "Put it in quotes" if entry.kind == "mapping" else "No value is taken from your shell"
            raise YamlError(entry.line, f"an entry of `{field}` is NAME=value. {advice}")
        children += _text(entry, name), _text(entry, value)
    return YamlNode("mapping", entries.line, children=children)


def _environment(value: YamlNode) -> Fields:
    variables = _variables("environment", value) if value.kind == "list" else value
    for name, part in variables.pairs():
        if part.is_null:
            advice = 'No value is taken from your shell. Write "" for an empty one'
            raise YamlError(name.line, f"{name.text[:80]} in `environment` has no value. {advice}")
        _refuse_interpolation(part, "environment", "env")
    yield "env", variables


def _refuse_interpolation(value: YamlNode, key: str, field: str) -> None:
    if _INTERPOLATION.search(value.text):
        cause = f"Compose would replace the `$` in `{key}`, and raftctl does not"
        raise YamlError(value.line, f"{cause}. Write the final text in `{field}`, which is kept as typed")


def _depends_on(value: YamlNode) -> Fields:
    def awaits_success(options: YamlNode) -> bool:
        given = {key.text: part.text for key, part in options.pairs() if not is_extension(key.text)}
        return given == {"condition": _SUCCEEDED}

    if value.kind != "mapping" or not all(each.kind == "mapping" and awaits_success(each) for _, each in value.pairs()):
        raise YamlError(
            value.line,
            "`depends_on` waits for a service to start, and a job can only wait for batch jobs to succeed. "
            "For that, write `after: [NAME]`. A service needs no order, because it is restarted until it stays up",
        )
    yield "after", YamlNode("list", value.line, children=[name for name, _ in value.pairs()])


def _restart(value: YamlNode) -> Fields:
    if not re.fullmatch(_RESTART, value.text.lower()):
        advice = "Write `kind: service` to restart a task whenever it ends, or `retries: N` to retry a failure"
        raise YamlError(value.line, f"`restart` takes no, always, unless-stopped or on-failure:N. {advice}")
    policy, _, retries = value.text.lower().partition(":")
    yield "kind", _text(value, "batch" if policy in ("no", "on-failure") else "service")
    if retries:
        yield "retries", _text(value, retries)


def _health_test(value: YamlNode) -> Fields:
    for word in (value, *value.children):
        _refuse_interpolation(word, "healthcheck.test", "health.command")
    match value.kind, [word.text for word in value.children]:
        case "text", _:
            yield "health.command", value
        case "list", ["CMD", *_]:
            yield "health.command", replace(value, children=value.children[1:])
        case "list", ["CMD-SHELL", _]:
            yield "health.command", value.children[1]
        case _:
            raise YamlError(value.line, "`healthcheck.test` takes text, [CMD, PROGRAM, ...] or [CMD-SHELL, TEXT]")


def _memory(value: YamlNode) -> Fields:
    """Yield a memory limit. Compose counts `512m` and `512mb` in 1024s, and `resources.memory` counts them in 1000s."""
    yield "resources.memory", replace(value, text=re.sub(r"(?i)(?<=[0-9 ])([kmgt])b?$", r"\1iB", value.text))


def _version(value: YamlNode) -> Fields:
    """Yield nothing, as Compose also ignores the version of its format."""
    if not re.fullmatch(_VERSION, value.text):
        raise YamlError(value.line, "a job has no `version`. Keep a note of yours under `x-version`")
    yield from ()


def _renamed(field: str, *, unlimited: str | None = None) -> Callable[[YamlNode], Fields]:
    """Return the rewriter of a key that only has another name. A value that matches `unlimited` sets nothing."""

    def fields(value: YamlNode) -> Fields:
        if not (unlimited and re.fullmatch(unlimited, value.text)):
            yield field, value

    return fields


def _text(place: YamlNode, text: str) -> YamlNode:
    return YamlNode("text", place.line, text)


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "patternProperties": {"^x-": {}}, "additionalProperties": False}


_AMOUNT, _COUNT = {"type": ["string", "number"]}, {"type": "integer"}
VARIABLE_LIST = {"type": "array", "items": {"type": "string", "pattern": "="}}
"""The JSON Schema of variables that are written as a list."""
_VARIABLES = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
_CONDITION = _object({"condition": {"const": _SUCCEEDED}}) | {"required": ["condition"]}
_CPUS = _renamed("resources.cpu", unlimited=r"0(\.0*)?"), _AMOUNT
_PIDS = _renamed("resources.processes", unlimited="-1"), _COUNT
_KEYS: dict[str, tuple[Callable[[YamlNode], Fields], dict[str, Any]]] = {
    "version": (_version, _AMOUNT | {"pattern": f"^{_VERSION}$"}),
    "environment": (_environment, {"anyOf": [_VARIABLES, VARIABLE_LIST]}),
    "depends_on": (_depends_on, {"type": "object", "additionalProperties": _CONDITION}),
    "restart": (_restart, {"type": "string", "pattern": f"^({_RESTART})$"}),
    "stop_signal": (_renamed("stop.signal"), {"type": "string"}),
    "stop_grace_period": (_renamed("stop.grace"), _AMOUNT),
    "mem_limit": (_memory, _AMOUNT),
    "cpus": _CPUS,
    "pids_limit": _PIDS,
    "scale": (_renamed("replicas"), _COUNT),
    "deploy.mode": (_renamed("mode"), {"enum": ["replicated", "global"]}),
    "deploy.replicas": (_renamed("replicas"), _COUNT),
    "deploy.resources.limits.memory": (_memory, _AMOUNT),
    "deploy.resources.limits.cpus": _CPUS,
    "deploy.resources.limits.pids": _PIDS,
    "healthcheck.test": (_health_test, {"type": ["string", "array"]}),
    "healthcheck.interval": (_renamed("health.interval"), _AMOUNT),
    "healthcheck.timeout": (_renamed("health.timeout"), _AMOUNT),
    "healthcheck.retries": (_renamed("health.failures"), _COUNT),
}
"""The accepted keys by their dotted names, each with its rewriter and its JSON Schema."""
_GROUPS = "deploy", "deploy.resources", "deploy.resources.limits", "healthcheck"


def schema_properties(group: str = "") -> dict[str, Any]:
    """Return the JSON Schema of each accepted key of a job, or of one of its groups of keys."""
    keys = {name: schema for name, (_, schema) in _KEYS.items() if name.rpartition(".")[0] == group}
    groups = {name: _object(schema_properties(name)) for name in _GROUPS if name.rpartition(".")[0] == group}
    return {name.rpartition(".")[2]: schema for name, schema in (keys | groups).items()}
