"""Reading a job's `pip` field."""

import random

import pytest

import statemachine as sm
from statemachine.client.jobspec import requirements
from statemachine.client.jobspec.compile import pack

TEXT = """# Ours
--extra-index-url https://example.invalid/simple
-r more/base.txt
Requests[socks] >= 2.0  # a comment
six==1.16 ; python_version < "4" \\
    --hash=sha256:bb \\
    --hash sha256:aa
    # via ours
-e git+https://example.invalid/tool.git#egg=tool
"""
EXPECTED = """--extra-index-url https://example.invalid/simple
git+https://example.invalid/tool.git#egg=tool
my-base
requests[socks]>=2.0
six==1.16; python_version < "4" --hash=sha256:aa --hash=sha256:bb"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_with_those_that_it_includes_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("My_Base\n-c 'our pins.txt'\n--requirement=../all.txt")
    (tmp_path / "more/our pins.txt").write_text("urllib3<3")
    (tmp_path / "all.txt").write_text(TEXT, encoding=encoding, newline=newline)

    assert requirements.read(str(tmp_path / "all.txt")) == (EXPECTED, "urllib3<3")


def test_order_spelling_and_repeats_make_no_difference():
    assert requirements.read(["B_c >= 1", "a", "a"]) == requirements.read(["a", "b-c>=1"]) == ("a\nb-c>=1", "")
    assert requirements.read("pandas") == ("pandas", "")


def test_a_missing_file_is_not_taken_for_a_package():
    with pytest.raises(sm.Invalid, match=r"cannot read no-such-requirements\.txt"):
        requirements.read(["no-such-requirements.txt"])


@pytest.mark.parametrize(
    ("line", "naming"),
    [
        ("numpy=1.2", "numpy=1.2"),
        ("-e .", "path on this machine"),
        ("tool-1.0-py3-none-any.whl", "path on this machine"),
        ("--find-links wheels", "path on this machine"),
        ("--target /usr", "--target"),
        ("-r https://example.invalid/all.txt", "URL"),
        ("-i https://ada:hunter2@example.invalid", "password"),
    ],
)
def test_a_bad_line_is_named_with_its_file(tmp_path, line, naming):
    (tmp_path / "all.txt").write_text(f"six\n\n{line}\n")

    with pytest.raises(sm.Invalid, match=rf"all\.txt, line 3: .*{naming}") as raised:
        requirements.read([str(tmp_path / "all.txt")])

    assert "hunter2" not in str(raised.value)


def test_pip_cannot_go_with_an_image():
    with pytest.raises(sm.Invalid, match=r"`pip`.*`image`"):
        pack(sm.Job(name="job", image="python:3.12", pip=["six"]))


def test_any_text_is_read_or_refused_and_what_is_read_reads_the_same_again(tmp_path):
    chance, path = random.Random(1), tmp_path / "all.txt"
    pieces = [*TEXT.split(), *"\\\n\n\n  '\"#;@=[", "-r", "-c", "-f", "${A}", "all.txt", "--pre", "\0"]
    for _ in range(500):
        path.write_text("".join(chance.choices(pieces, k=chance.randint(1, 5))))
        try:
            text, _ = requirements.read([str(path)])
        except sm.Invalid:
            continue
        path.write_text(text)
        assert requirements.read([str(path)])[0] == text
