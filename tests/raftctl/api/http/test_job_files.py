"""A job file from a request never touches this machine's files."""

import asyncio
import json

import pytest

import statemachine as sm
from raftctl.api.http import job_files


def parse(**fields):
    return asyncio.run(job_files.parse(json.dumps({"name": "job", "command": "true"} | fields).encode()))


@pytest.fixture(autouse=True)
def _folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "local.txt", "numpy":
        (tmp_path / name).write_text("private\nvalue\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"files": ["local.txt"]},
        {"each": "local.txt"},
        {"each": "/dev/stdin"},
        {"each_file": "*.txt"},
        {"each_row": "local.txt"},
        {"pip": "local.txt"},
        {"pip": ["rich", "-c local.txt"]},
        {"pip": ["rich\n--require\\\nment=local.txt"]},
        {"notify": [{"command": "./local.txt"}]},
    ],
    ids=str,
)
def test_a_field_that_names_a_local_file_is_refused(fields):
    with pytest.raises(sm.Invalid, match=f"`{next(iter(fields))}.*names a local file"):
        parse(**fields)


def test_values_are_taken_as_they_are_even_if_a_file_has_that_name():
    (job,) = parse(pip="numpy", each=["local.txt"], env={"A": "$HOME 😀"})

    assert (job.pip, job.each, job.env) == (["numpy"], ["local.txt"], {"A": "$HOME 😀"})
