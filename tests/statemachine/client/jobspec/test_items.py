"""How an item, and the parts of one that is a path, reach a command."""

import shlex

import pytest

from statemachine import Invalid, Job
from statemachine.client.jobspec.compile import pack


def spec_for(command, item="d/a.png"):
    return pack(Job(name="job", command=command, each=[item])).spec


@pytest.mark.parametrize(
    ("item", "parts"),
    [
        ("a.png", "a|a.png|.|a"),
        ("d/a.tar.gz", "d/a.tar|a.tar.gz|d|a.tar"),
        ("d.x/a", "d.x/a|a|d.x|a"),
        ("d/.rc", "d/|.rc|d|"),
        ("/a.", "/a|a.|/|a"),
        ("/", "/||/|"),
        ("d/e/", "d/e/||d|"),
        ("a//b.c", "a//b|b.c|a|b"),
        ("{}/{.} $x.y z", "{}/{.} $x|{.} $x.y z|{}|{.} $x"),
    ],
)
def test_the_parts_of_a_path_are_those_that_gnu_parallel_gives(item, parts):
    assert spec_for(["t", "{.}|{/}|{//}|{/.}", "{}"]).arguments(item) == ["t", parts, item]


def test_a_base_name_does_not_become_an_option():
    assert spec_for(["t", "{/}", "out/{/.}"]).arguments("d/-f.x") == ["t", "./-f.x", "out/-f"]


@pytest.mark.parametrize("beside", ["{}", "{.}"])
def test_braces_of_other_languages_and_escaped_ones_are_literal(beside):
    others = ["{{.}}", "${/}", "{a: .}", "{/a/}", "{.,..}", r"\{.\}"]

    spec = spec_for(["t", beside, *others, r"s/\{/}/", r"\\{.}"])

    assert spec.arguments("a")[2:] == [*others, "s/{/}/", r"\{.}"]
    assert spec.has_path_parts == (beside == "{.}")


def test_a_part_is_refused_in_a_shell_string_unless_it_is_escaped():
    with pytest.raises(Invalid, match="shell string"):
        spec_for("touch {.}.jpg")

    assert spec_for(["sh", "-c", r"echo \{.} $0", "{/}"]).arguments("d/a") == ["sh", "-c", "echo {.} $0", "a"]
    assert pack(Job(name="job", command=r"echo {.} \{.}")).spec.arguments(None)[2] == r"echo {.} \{.}"


@pytest.mark.parametrize(
    "line",
    [
        "python3 -uc 'open(\"{}\")'",
        "timeout 5 /usr/bin/perl -ne 'print \"{/.}\"'",
        "ssh host cat {}",
        "flock /tmp/lock -c 'cat {}'",
        "su - ann -c 'cat {}'",
        "env -S 'cat {}'",
        "./python -c 'open(\"{}\")'",
        "/opt/openssh/ssh host cat {}",
        "flock -w 5 /tmp/lock ssh host cat {}",
        "strace -f ssh -v host cat {}",
        "sshpass -e ssh host cat {}",
        "docker exec box ssh host cat {}",
        "env PYTHONPATH=/opt/spark/python python -c 'open(\"{}\")'",
        "env HOME=/tmp/x python -c {}",
        "uv run --project ./python python -c 'open(\"{}\")'",
        "docker run python python -c 'open(\"{}\")'",
        "sudo -u node node -e 'f(\"{}\")'",
        "conda run -n python --no-capture-output node -e 'f(\"{}\")'",
        "su node -c 'cat {}'",
        "su -s /bin/dash ann -c 'cat {}'",
        "su ann '--command=cat {}'",
        "flock -w 5 /tmp/lock -c 'cat {}'",
        "env -u HOME -S 'cat {}'",
        "python -W ignore -X utf8 -c 'open(\"{}\")'",
        "python '-copen(\"{}\")'",
        "python -Xpycache_prefix=/tmp -uc 'open(\"{}\")'",
        "perl -I lib -e 'use strict;' -e 'f(\"{}\")'",
        "perl -0777ne 'f(\"{}\")'",
        "ruby -r json -e 'f(\"{}\")'",
        "node --require dotenv -p 'f(\"{}\")'",
        "julia -t 4 -e 'f(\"{}\")'",
        "docker exec box python -c 'open(\"{}\")'",
        "env A=1 nice -n 5 sudo -u ann ssh host cat {}",
        "uv run --with numpy python -c 'open(\"{}\")'",
        "flock /tmp/lock .venv/bin/python -c 'open(\"{}\")'",
    ],
)
def test_an_item_that_would_change_another_programs_code_is_refused(line):
    assert spec_for(shlex.split(line), "d/größe-1.png").slots == 1
    with pytest.raises(Invalid, match="RAFTCTL_ITEM"):
        spec_for(shlex.split(line), "it's.png")
    with pytest.raises(Invalid, match="RAFTCTL_PARAM_V"):
        command = shlex.split(line.replace("{}", "{v}").replace("{/.}", "{v}"))
        pack(Job(name="job", command=command, matrix={"n": ["1"], "v": ["a", "it's"]}))


@pytest.mark.parametrize(
    "line",
    [
        "python3 -c 'print(1)' {}",
        "python3 run.py -c {}",
        "python3 -u -W ignore run.py -c configs/{}",
        "env CONFIG=/etc/ssh cp -r {} out",
        "python -c 'main()' -c configs/{}",
        "node --enable-source-maps cli.js -p {}",
        "julia --project run.jl -e {}",
        "ruby --yjit tool.rb -e {}",
        "uv run --python python3.12 --no-sync train.py -c configs/{}",
        "flock /tmp/lock wc -c {}",
        "flock -n -w 5 /tmp/lock wc -c logs/{}",
        "perl -e 'use strict;' -e 'print @ARGV' {}",
        "rsync -e ssh {} host:backup/",
        "timeout 1h rsync -a -e ssh {} host:backup/",
        "sudo -E rsync -ave ssh notes {} host:backup/",
        "cp -t /etc/ssh {}",
        "grep ssh -n {}",
        "grep python -c {}",
        "./script -c {}",
    ],
)
def test_any_item_may_be_an_argument_of_such_a_program(line):
    assert spec_for(shlex.split(line), "it's.png").slots == 1


@pytest.mark.parametrize(("program", "plain", "special"), [("python -c", "$`@", "\\"), ("perl -e", "#", "$@")])
def test_only_what_is_special_in_that_language_is_refused(program, plain, special):
    command = [*program.split(), 'print("{}")']

    assert spec_for(command, plain).slots == 1
    for item in special:
        with pytest.raises(Invalid, match="RAFTCTL_ITEM"):
            spec_for(command, item)
