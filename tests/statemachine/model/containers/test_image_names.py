"""The names of images, and the fields of a job that has one."""

import contextlib

import pytest
from hypothesis import given

import statemachine as sm
from statemachine.client.jobspec.compile import pack
from statemachine.model.containers.image_names import Reference
from statemachine.model.jobs.spec import Container
from tests.fuzzing import damaged

DIGEST = "sha256:" + "ab" * 32
IMAGE = "cluster.local/web:1"
IN_FULL = {
    "web": "docker.io/library/web:latest",
    "team/web:1.4": "docker.io/team/web:1.4",
    "index.docker.io/web": "docker.io/library/web:latest",
    "Cluster.Local/a/b_c:V1": "cluster.local/a/b_c:V1",
    "localhost/web": "localhost/web:latest",
    "[::1]:5000/web:1": "[::1]:5000/web:1",
    f"host:5000/web:1@{DIGEST}": f"host:5000/web@{DIGEST}",
}


@pytest.mark.parametrize("typed", IN_FULL)
def test_a_name_is_completed_as_docker_does(typed):
    assert str(Reference.parse(typed)) == IN_FULL[typed]


@pytest.mark.parametrize(
    "typed", ["", "Web", "web:", "-web", "a//b", "a.b/../c", "web@sha256:ab", "web\n", "http://a/b"]
)
def test_a_malformed_name_is_refused(typed):
    with pytest.raises(sm.Invalid):
        Reference.parse(typed)


@given(damaged(*IN_FULL))
def test_a_name_is_refused_or_reads_back_the_same(typed):
    full = IMAGE
    with contextlib.suppress(sm.Invalid):
        full = str(Reference.parse(typed))

    assert str(Reference.parse(full)) == full


@pytest.mark.parametrize(
    ("fields", "command", "container"),
    [
        ({}, (), Container(IMAGE, keeps_entrypoint=True, keeps_signal=True)),
        ({"args": ["-v"]}, ("-v",), Container(IMAGE, keeps_entrypoint=True, keeps_signal=True)),
        ({"command": ["ls"], "stop": {"signal": "TERM"}}, ("ls",), Container(IMAGE)),
    ],
)
def test_the_image_decides_what_the_job_leaves_out(fields, command, container):
    spec = pack(sm.Job(name="a", image=IMAGE, **fields)).spec

    assert (spec.command, spec.container) == (command, container)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "needs a command or an image"),
        ({"args": ["-v"]}, "take an `image`"),
        ({"image": IMAGE, "command": ["ls"], "args": ["-v"]}, "and no `command`"),
        ({"image": "Web"}, "lower case"),
        ({"command": ["ls"], "user": "1:1"}, "only a container's user"),
        ({"command": ["ls"], "disks": [{"name": "d", "mount": "/d"}]}, "only for a job with an `image`"),
        ({"image": IMAGE, "disks": [{"name": "d", "mount": "/a/../b"}]}, "absolute path"),
        ({"image": IMAGE, "disks": [{"name": "d", "mount": "/a"}, {"name": "e", "mount": "/a/b"}]}, "within"),
    ],
)
def test_fields_that_do_not_go_together_are_refused(fields, cause):
    with pytest.raises(sm.Invalid, match=cause):
        pack(sm.Job(name="a", **fields))
