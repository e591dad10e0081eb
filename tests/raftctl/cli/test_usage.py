"""Help, and what a mistyped command line is told."""

import json
import re

import pytest

from raftctl.cli.root import main
from tests.surface.describing import commands


@pytest.fixture
def typed(monkeypatch, capsys, tmp_path):
    def typed(line, code=2):
        monkeypatch.setenv("RAFTCTL_DATA_DIR", str(tmp_path / "absent"))
        monkeypatch.setattr("sys.argv", ["raftctl", *line.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        assert ended.value.code == code
        return "".join(capsys.readouterr())

    return typed


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("stauts", "there is no command 'stauts'. Did you mean `raftctl status` or `raftctl ca status`?"),
        ("job log x", "there is no command 'log'. Did you mean `raftctl job logs`?"),
        ("logs x", "Did you mean `raftctl job logs` or `raftctl task logs`?"),
        ("backup", "Did you mean `raftctl snapshot save`?"),
        ("init", "Did you mean `raftctl bootstrap`?"),
        ("version", "Did you mean `raftctl --version`?"),
        ("job run x", "Did you mean `raftctl run`?"),
        ("kv set a 1", "Did you mean `raftctl kv put`?"),
        ("kv delete a", "Did you mean `raftctl kv rm`?"),
        ("help run", "there is no command 'help'.\n"),
        ("secret get a", "there is no command 'get'.\n"),
        *((word, f"there is no command '{word}'.\n") for word in ("unlock", "pull", "rmi")),
        ("scale", "Did you mean `raftctl job scale`?"),
        ("exec", "Did you mean `raftctl task exec`?"),
        ("kill web", "Did you mean `raftctl job stop`?"),
        ("restart web", "Did you mean `raftctl job rerun` or `raftctl task restart`?"),
        ("up", "Did you mean `raftctl apply`?"),
        ("jobs", "Did you mean `raftctl job`?"),
        ("job status x", "Did you mean `raftctl job inspect`?"),
        ("run --retires 2 true", "--retries"),
        ("run --rm true", "'--rm'.\n"),
        ("status --json", "Did you mean `--format json`?"),
        ("apply jobs.yaml", "missing option '-f'"),
        ("completion", "Choose from: bash, zsh, fish."),
        ("user add ada --output x", "Choose from: reader, writer, operator, admin."),
        ("run --retries many true", "'many' is not a whole number of 0 or more."),
        ("network --prefix 30", "'30' is not a whole number from 8 to 29."),
        ("run --collect out true", "--collect needs --output"),
        ("run --collect out --output x --detach true", "`raftctl job fetch`"),
    ],
)
def test_a_mistake_gets_two_lines_that_say_what_was_meant(typed, line, told):
    message = typed(line)

    assert told in message
    assert re.fullmatch(r"error: [^A-Z].*\nRun `raftctl.* --help`\.\n", message)


def test_an_option_of_a_locked_command_is_pointed_to_the_two_dashes(typed):
    assert "If it is COMMAND's, put -- before COMMAND." in typed("lock name ls -l", code=125)


@pytest.mark.parametrize("path", sorted({"", *(part for path, _ in commands() for part in (path, path.split()[0]))}))
def test_help_is_whole_and_keeps_the_common_options_apart(typed, path):
    text = typed(f"{path} --help", code=0)

    assert not re.search(r"[a-z,]\.\.\.$|[<>]=|TEXT|INTEGER", text, re.MULTILINE)
    own, common = text.split("Options for every command:")
    assert "--request-timeout" in common
    assert "--help" in common
    assert "--request-timeout" not in own
    assert "Commands:" not in common


@pytest.mark.parametrize(
    ("line", "exit_code", "code"),
    [
        ("--format json kv get key", 3, "node_not_running"),
        ("kv get key --format=JSON", 3, "node_not_running"),
        ("stauts --format json", 2, "usage"),
        ("--bogus status --format json", 2, "usage"),
        ("kv get --bogus --format=json", 2, "usage"),
        ("kv put key --bogus --format json", 2, "usage"),
        ("network --prefix 30 --format json", 2, "usage"),
        ("--format json run --collect out true", 2, "usage"),
        ("lock --format json name", 125, "usage"),
        ("lock --format json name true", 125, "node_not_running"),
        ("config set quota \udcff\x1bé --format json", 2, "invalid"),
    ],
    ids=ascii,
)
def test_an_error_in_json_is_one_line_with_the_same_message_and_a_code(typed, line, exit_code, code):
    (printed,) = typed(line, exit_code).splitlines()
    as_text = typed(re.sub("(?i)json", "text", line), exit_code)

    assert json.loads(printed) == {"error": as_text.removeprefix("error: ").removesuffix("\n"), "code": code}


def test_a_group_with_no_command_is_a_usage_error_in_json(typed):
    assert json.loads(typed("--format json kv"))["code"] == "usage"


@pytest.mark.parametrize("line", ["run --retries many prog --format json", "run --bogus -- prog --format json"])
def test_the_format_option_of_a_jobs_own_command_does_not_change_errors(typed, line):
    assert typed(line).startswith("error: ")
