"""An exported job compiles to the spec that it came from."""

import random

import msgspec
import pytest

import statemachine as sm
from statemachine.client.jobspec import export, file as job_file
from statemachine.client.jobspec.compile import pack

SERVICE = {"kind": "service", "ports": {"http": {"publish": 8080, "target": 80}, "admin": None}}
JOBS = [
    {},
    {"command": "echo $HOME", "completions": 0, "retries": 2, "timeout": 1.5, "lost_after": 0, "keep_runs": 0},
    {"command": (), "image": "redis:7", "args": ["--port", "1"], "stop": {"signal": "TERM", "grace": "2m"}},
    {"image": "redis", "user": "1:2", "disks": ["a", {"name": "b", "mount": "/b"}], "uses": ["db"]},
    {"mode": "global", "constraints": {"zone": "1"}, "priority": -1, "on_lost": "fail", "stop": {"scope": "all"}},
    {"resources": {"cpu": 0.1, "memory": "1GiB", "disk_space": 999, "processes": 5, "gpus": 1, "custom": {"x": 2}}},
    {"command": ["run", "{lr}"], "matrix": {"lr": ["0.10", "1e-3"], "my seed": ["", "null"]}, "max_failures": 1},
    {"schedule": "@daily", "timezone": "Asia/Tokyo", "overlap": "queue", "outputs": ["*.txt"], "concurrency": 2},
    {"after": ["c", "a"], "inputs": ["a", {"job": "b", "files": "{slot}.json", "slots": "same"}]},
    {"pip": ["numpy>=2", "--pre"], "python": "3.10", "secrets": {"KEY": "key"}},
    {"notify": [{"webhook": "https://chat.test/a#b"}, {"on": "failed", "webhook": {"secret": "s"}}, {"command": "x"}]},
    {"sidecars": [{"name": "log", "command": "tail -f x"}], "files": ["data", "run.sh"]},
    {"each_file": "data/**/*.csv", "files": ["run.sh"]},
    {"each_file": "*.sh"},
    {"each": ["a.b"], "command": ["t", "{.}", r"\{/}"]},
    {"each": ["a.b"], "command": ["t", "{}", r"\{.}", r"\\{//}", "{{.}}"]},
    SERVICE | {"replicas": 0, "health": {"http": "/", "port": "admin", "interval": "200ms", "failures": 1}},
    SERVICE | {"mode": "global", "health": {"command": ["true"]}, "update": {"parallelism": 2, "on_failure": "pause"}},
    SERVICE | {"resources": {"gpus": 1}, "update": {"order": "start-first", "timeout": 7}},
]
WORDS = [
    *"null",
    "~",
    "null",
    "true",
    "010",
    "1e3",
    " ",
    "",
    "#",
    ": ",
    "- ",
    "\n",
    "\r",
    "\t",
    "'",
    '"',
    "\\",
    "<<",
    "=",
]
WORDS += ["\x1b[2J", "\x85", "\u2028", "\ufeff", "é", "😀", "*", "&a", "[", "{", "%", "---", "2030-01-01"]


def round_trip(folder, fields):
    packed = pack(sm.Job(**{"name": "job", "command": ["true"]} | fields))
    items = [item for chunk in packed.spec.items for item in packed.chunks[chunk.address].decode().split("\0")]
    exported = export.export(packed.spec, items)
    (folder / "job.yaml").write_text(exported.text)
    assert [each.spec for each in job_file.read(folder / "job.yaml")] == [packed.spec], exported.text
    return exported


@pytest.mark.parametrize("fields", JOBS)
def test_an_exported_job_compiles_to_the_same_spec(tmp_path, monkeypatch, fields):
    monkeypatch.chdir(tmp_path)
    for name in ("run.sh", "data/a[1].csv", "data/deep/b.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    if "each_file" in fields and "data" in fields["each_file"]:  # A task's files go beside the exported file.
        for name in ("a[1].csv", "deep"):
            (tmp_path / name).symlink_to(tmp_path / "data" / name)

    assert bool(round_trip(tmp_path, fields).warnings) == bool(
        fields.keys() & {"files", "each_file", "secrets", "notify"}
    )


def test_the_examples_use_every_field_of_a_job():
    used = {"name", "each", "each_row", "suspect_rows", "env"}.union(*JOBS)

    assert used == {field.name for field in msgspec.structs.fields(sm.Job)}


def test_any_text_is_exported_exactly_and_without_control_characters(tmp_path):
    chooser = random.Random(1)
    texts = ["".join(chooser.choices(WORDS, k=chooser.randint(1, 3))) for _ in range(150)] + WORDS
    names = [text for text in texts if text and "=" not in text]
    fields = {"command": ["echo", *texts], "each": texts, "env": dict(zip(names, texts, strict=False))}

    assert round_trip(tmp_path, fields).text.replace("\n", "").isprintable()


def test_an_export_says_that_a_job_which_runs_once_would_become_a_stage():
    spec = pack(sm.Job(name="job", command="true", inputs=["fetch"])).spec

    assert export.export(spec, []).warnings == []
    assert "stage" in export.export(msgspec.structs.replace(spec, is_one_off=True), []).warnings[0]


def test_an_export_names_the_files_and_secrets_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/a\nb.py").touch()

    warnings = " ".join(round_trip(tmp_path, {"files": ["lib"], "secrets": {"KEY": "api-key"}}).warnings)

    assert all(words in warnings for words in (r"lib/a\nb.py", "api-key", "raftctl plan"))
