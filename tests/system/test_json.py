"""The fields that each command prints with `--format json`. Scripts rely on them, so a line may only gain fields."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest

import statemachine as sm
from tests.statemachine.kernel import bank
from tests.surface.describing import commands
from tests.system.harness import RAFTCTL

ROOT = Path(__file__).parents[2]
_MAPS = {
    "resources",
    "free_resources",
    "labels",
    "record",
    "digests",
    "placements",
    "subnets",
    "missing",
    "stranded_volumes",
}
_MAPS |= {"usage", "problems", "failures"}  # Whether these are empty depends on timing.
_ELSEWHERE = {
    "completion": "a script",
    "job schema": "compared with docs/job.schema.json",
    "kv export": "a file for `kv import`",
    "kv watch": "a stream of sm.Change",
    "lock": "its command's output",
    "task exec": "its command's output",
    "ui": "serves until it is interrupted, and so is among the tests of HTTP",
    "image ls": "a list of sm.ImageInfo",
    "image prune": "a list of sm.PruneResult",
    "image rm": "needs a registry, and so is among the tests of containers",
    "image push": "an sm.ImageInfo",
    "registry enable": "needs root, and so is among the tests of containers",
}
_APP = "--app", f"{bank.__name__}:app"
_JOBS = """
name: web
kind: service
command: [sleep, "%d"]
ports: {http: {}}
"""


def shape(document):
    if isinstance(document, list):
        return f"[{shape(document[0])}]" if document and isinstance(document[0], dict) else ""
    if not isinstance(document, dict):
        return ""
    inner = {name: "" if name in _MAPS else shape(value) for name, value in document.items()}
    return "{" + ", ".join(f"{name}: {part}" if part else name for name, part in inner.items()) + "}"


def shapes(cluster, folder):
    first, second, heir = (cluster.node() for _ in range(3))
    found = {}

    def ask(command, *args, node=first):
        document = node.json(*command.split(), *args)
        found[command] = shape(document)
        return document

    invite = ask("bootstrap", "--name", "n1", "--listen", first.listen, *_APP)["invite"]
    ask("join", invite["peer"], "--code", invite["code"], "--name", "n2", "--listen", second.listen, *_APP, node=second)
    with first.connect() as client:
        client.call(bank.deposit, "ada")
    for command in ("status", "invite", "node ls", "leader transfer", "check", "network", "job retention", "events"):
        ask(command)
    for command in ("demote", "inspect", "drain", "uncordon"):
        ask(f"node {command}", "n2")
    ask("node label", "n2", "zone=east")

    for command in ("tables", "commands", "compact"):
        ask(f"app {command}")
    ask("app rows", "accounts")
    ask("systemd install", "--output", folder / "units")
    ask("config ls")
    ask("config set", "quota", "1GiB")
    ask("kv put", "key", "value")
    with first.connect() as client:
        (lock := client.lock("key", ttl=60)).acquire()
        ask("locks ls")
        ask("locks inspect", "key")
        ask("locks revoke", "key")
        with contextlib.suppress(sm.LockLost):
            lock.release()
        client.queue("key").put(b"")
        ask("queue ls")
        ask("queue clear", "key")
    ask("secret put", "key", "value")
    ask("user add", "key", "--role", "reader", "--output", folder / "user.json")
    ask("user token", "key")
    fingerprint = ask("ca status")["fingerprint"]
    found["ca trust"] = shape(
        json.loads(
            subprocess.check_output(
                [RAFTCTL, "--credentials", folder / "user.json", "--format", "json", "ca", "trust", fingerprint]
            )
        )
    )
    ask("ca rotate")
    ask("disk create", "key", "--node", "n1")
    ask("kv get", "key")
    (folder / "keys.jsonl").write_text(first.run("kv", "export").stdout)
    ask("kv import", folder / "keys.jsonl")
    ask("disk inspect", "key")
    ask("disk move", "key", "n2")
    for noun in ("kv", "secret", "user", "disk"):
        ask(f"{noun} ls")
        ask(f"{noun} rm", "key")
    ask("registry login", "registry.test")
    ask("registry logout", "registry.test")

    ask("run", "--name", "once", "--output", "out", "--", "touch", "out")
    (task,) = ask("task ls")
    ask("task inspect", task["id"])
    ask("task logs", task["id"])
    ask("job fetch", "once", folder / "out")
    ask("job ls")
    for command in ("inspect", "history", "logs", "why", "rerun", "wait", "rm"):
        ask(f"job {command}", "once")
    for seconds in (600, 601):
        (folder / "jobs.yaml").write_text(_JOBS % seconds)
        ask("plan", "-f", folder / "jobs.yaml")
        ask("apply", "-f", folder / "jobs.yaml", "--wait")
    ask("job export", "web")
    ask("top")
    ask("task restart", next(each["id"] for each in first.json("task", "ls", "web") if each["healthy"]))
    ask("job scale", "web", 2)
    for command in ("addresses", "rollback", "stop"):
        ask(f"job {command}", "web")

    ask("node promote", "n2")
    ask("node cordon", "n2")
    ask("node rm", "n2")
    ask("snapshot save", folder / "backup")
    ask("snapshot restore", folder / "backup", *_APP, node=heir)
    for command in ("stop", "recover", "start"):
        ask(command)
    return found


@pytest.mark.thorough
def test_every_command_prints_the_listed_fields(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = shapes(cluster, tmp_path)

    assert sorted([*found, *_ELSEWHERE]) == sorted(name for name, _ in commands())
    lines = [f"{command}: {fields}" for command, fields in sorted(found.items())]
    assert lines == (ROOT / "tests/surface/json.txt").read_text().splitlines()


def test_the_docs_name_every_listed_field():
    section = (ROOT / "docs/cli.md").read_text().partition("## JSON")[2]
    listed = (ROOT / "tests/surface/json.txt").read_text()

    assert set(re.findall(r"\w+", listed)) - set(re.findall(r"\w+", section)) == set()
