"""What a real bash offers at the press of Tab."""

import subprocess

import pytest

from tests.system.harness import TIMEOUT

_PRESS_TAB = """
eval "$(raftctl completion bash)"
COMP_WORDS=(raftctl "$@") COMP_CWORD=$#
_raftctl_completion raftctl
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture
def offers(node):
    def offers(*words):
        command = "bash", "--norc", "-c", _PRESS_TAB, "bash", *map(str, words)
        done = subprocess.run(command, env=node.env, capture_output=True, text=True, timeout=TIMEOUT, check=True)
        assert done.stderr == ""
        return done.stdout.split()

    return offers


@pytest.mark.thorough
def test_commands_and_options_are_completed_with_no_cluster(offers):
    assert offers("sta") == ["start", "status"]
    assert offers("job", "re") == ["rerun", "retention"]
    assert offers("invite", "--role", "r") == ["runner"]
    assert offers("config", "set", "n") == ["node-ttl"]
    assert offers("no-such-command", "zz") == offers("-d", "/nonexistent", "node", "rm", "n") == []


def test_names_come_from_the_cluster(offers, node):
    assert offers("-d", node.data_dir, "node", "drain", "n") == ["n1", "n2", "n3"]
    assert offers("run", "-d", node.data_dir, "--node", "n2") == ["n2"]


def test_a_tasks_id_is_completed(offers, node):
    [task] = node.json("task", "ls", node.json("run", "--", "true")["name"])

    assert offers("-d", node.data_dir, "task", "logs", task["id"][:6]) == [task["id"]]


def test_a_key_that_a_shell_would_act_on_is_not_offered(offers, node):
    with node.connect() as client:
        client.kv.transact(dict.fromkeys(("tab/plain", "tab/$(true)", "tab/a b", "tab/*", "tab/a;b"), ""))

    assert offers("-d", node.data_dir, "kv", "get", "tab/") == ["tab/plain"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_have_a_script(node, shell):
    assert f"_RAFTCTL_COMPLETE={shell}_complete" in node.run("completion", shell).stdout
