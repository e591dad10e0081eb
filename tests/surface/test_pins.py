"""What a program written against a release can rely on."""

import re

import pytest

import statemachine as sm
from tests.surface import describing
from tests.surface.describing import HERE, LISTS, PARTS

DOCS = HERE.parents[1] / "docs"


@pytest.mark.parametrize("file", LISTS)
def test_the_surface_is_as_listed(file):
    assert list(LISTS[file]()) == (HERE / file).read_text(encoding="utf-8").splitlines()


def test_the_blocking_and_the_async_classes_have_the_same_methods():
    with sm.connect("unused") as cluster:
        twins = [(type(getattr(cluster, part)), type(getattr(sm.connect_async("unused"), part))) for part in PARTS]
    twins += [(getattr(sm, name), getattr(sm, f"Async{name}")) for name in ("Cluster", "Replica", "Session", "Held")]

    for blocking, awaited in twins:
        assert list(describing.members("", blocking)) == list(describing.members("", awaited))


def test_every_public_error_derives_from_one():
    exports = (getattr(sm, name) for name in sm.__all__)
    errors = [export for export in exports if isinstance(export, type) and issubclass(export, BaseException)]

    assert errors
    assert all(issubclass(error, sm.Error) for error in errors)


def test_the_python_reference_has_every_name():
    words = set(re.findall(r"\w+", " ".join((DOCS / page).read_text() for page in ("python-reference.md", "cli.md"))))
    in_job_files = "Job", "Resources", "Stop", "Disk", "Sidecar", "Port", "Health", "Update"
    skipped = tuple(f"sm.{name}." for name in in_job_files)
    lines = (line for line in describing.python() if not line.startswith(skipped))
    names = {word for line in lines for word in re.findall(r"\w+", re.sub(r"=[^,)]*|:.*", "", line))}

    assert {name.removeprefix("Async") for name in names} - words - {"sm", "args", "kwargs"} == set()


def test_the_page_on_the_command_line_has_every_command_and_option():
    words = set(
        re.findall(r"[\w-]+", " ".join((DOCS / page).read_text() for page in ("cli.md", "jobs.md", "disks.md")))
    )
    names = {word for line in describing.command_line() for word in re.findall(r"(?<!\S)[a-z]+\b|--[\w-]+", line)}

    assert names - words == set()
