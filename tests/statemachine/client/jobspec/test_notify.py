"""`notify` in a job file."""

import pytest

from statemachine import Invalid
from statemachine.client.jobspec import file
from statemachine.model.alerts.rules import DEFAULT_EVENTS, Rule


@pytest.fixture
def read(tmp_path):
    def read(notify):
        (tmp_path / "job.yaml").write_text(f"name: job\ncommand: work\nnotify: {notify}\n")
        return file.read(tmp_path / "job.yaml")[0].spec

    return read


def test_on_is_a_key_and_not_a_boolean_and_a_script_is_shipped(read, tmp_path):
    (tmp_path / "page.sh").write_text("#!/bin/sh")

    spec = read("[{on: failed, webhook: {secret: chat}}, {webhook: 'https://x.test/a'}, {command: ./page.sh now}]")

    assert spec.notify == (
        Rule(("failed",), secret="chat"),
        Rule(DEFAULT_EVENTS, url="https://x.test/a"),
        Rule(command=("/bin/sh", "-c", "./page.sh now")),
    )
    assert [each.path for each in spec.files] == ["page.sh"]
    assert "x.test" not in repr(spec)


@pytest.mark.parametrize(
    ("notify", "cause"),
    [
        ("https://x.test/hidden", "takes a list"),
        ("[https://x.test/hidden]", "takes a mapping"),
        ("[{https://x.test/hidden}]", "unknown field"),
        ("[{webhook: x.test/hidden}]", "http or https"),
        ("[{webhook: {secret: https://x.test/hidden}}]", "name of a secret"),
        ("[{webhook: https://x.test/hidden, command: page}]", "either"),
        ("[{on: [failed]}]", "either"),
        ("[{on: [failure], command: page}]", "failed or"),
        ("[{on: [], command: page}]", "needs an event"),
        ("[{on: [crash_loop], command: page}]", "needs an event"),
        ("[{command: ./missing.sh}]", "no such file"),
    ],
)
def test_a_mistake_names_its_line_and_never_the_url(read, notify, cause):
    with pytest.raises(Invalid, match=f"line 3.*{cause}") as raised:
        read(notify)

    assert "hidden" not in str(raised.value)
