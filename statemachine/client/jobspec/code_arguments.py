"""Refuses an item or a value that would change the code in an argument of `python -c`, `ssh` and the like.

The cluster refuses any placeholder in a shell string. These other programs are checked only here, against the values
themselves, so that `python -c 'print({} ** 2)'` still takes numbers.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, pairwise

from statemachine.model import parameters, path_parts
from statemachine.model.jobs.spec import PLACEHOLDER, BadField
from statemachine.model.texts import quoted

_SPECIAL_TO_SHELL = re.compile(r"[^\w@%+=:,./\x80-\U0010ffff-]")
_QUOTING = r"""'"\\\n\r"""
_RUNS_CODE = (
    (r"su|runuser|flock|script", r"-[a-z]*c|--command", _SPECIAL_TO_SHELL),
    (r"env", r"-[a-z]*S|--split-string", _SPECIAL_TO_SHELL),
    (r"(python|pypy)[0-9.]*", r"-[A-Za-z]*c", re.compile(f"[{_QUOTING}]")),
    (r"Rscript", r"-e", re.compile(f"[{_QUOTING}]")),
    (r"perl", r"-[a-z]*[eE]", re.compile(f"[{_QUOTING}`$@]")),
    (r"ruby", r"-[a-z]*e", re.compile(f"[{_QUOTING}`]|#[{{$@]")),
    (r"node|julia", r"-[a-z]*[eE]|--eval", re.compile(f"[{_QUOTING}`$]")),
)
"""Programs, the option after which each takes code, and what changes the meaning of a string in that code."""
_TAKE_OPERAND_FIRST = "su", "runuser", "flock", "script"
_WRAPPER = re.compile(
    r"env|timeout|time|nice|ionice|chrt|taskset|numactl|nohup|setsid|stdbuf|flock|sudo|doas|runuser|sshpass|xvfb-run"
    r"|mpirun|mpiexec|srun|uvx?|poetry|pipenv|pdm|hatch|pixi|conda|(micro)?mamba|bundle|npx"
)
"""Matches the programs that run the rest of their arguments as a command."""
_WRAPPERS_ARGUMENT = re.compile(r"-.*|\w+=.*|\d.*|run|exec", re.DOTALL)
_REMOTE_SHELL_OPTION = re.compile(r"-[a-zA-Z]*e|--rsh")
"""Matches the option with which `rsync` is told to use `ssh`, which does not run the arguments that follow."""
_LONE_PLACEHOLDER = re.compile(r"\{[^{}]*\}")


def check_items(command: Sequence[str], items: Sequence[str]) -> None:
    """Raise `BadField` if `{}` or a part of it is in code, in which one of the items would not be plain text."""
    for program, code, special in _code_in(command):
        if placeholder := PLACEHOLDER if PLACEHOLDER in code else path_parts.first_in([code]):
            _check(program, placeholder, special, items, "RAFTCTL_ITEM")


def check_columns(command: Sequence[str], columns: Iterable[tuple[parameters.Column, Iterable[str]]]) -> None:
    """Do as `check_items` does for each column of a sweep, which is given with its values."""
    uses = [(program, set(parameters.placeholders([code])), special) for program, code, special in _code_in(command)]
    for column, values in columns:
        wanted = {special: program for program, names, special in uses if column.name in names}
        listed = list(values) if wanted else []
        for special, program in wanted.items():
            _check(program, f"{{{column.name}}}", special, listed, column.variable)


def _check(program: str, placeholder: str, special: re.Pattern[str], values: Sequence[str], variable: str) -> None:
    for found in filter(None, map(special.search, values)):
        raise BadField(
            "command",
            f"{placeholder} is in an argument that {program} runs as code, and {quoted(found.string)} holds "
            f"{found[0]!r}, which would change that code.\n"
            f"Have the code read the variable {variable}, or pass the value in another way.",
        )


def _code_in(command: Sequence[str]) -> Iterator[tuple[str, str, re.Pattern[str]]]:
    """Yield each program that runs one of the arguments as code, with that argument and its special characters.

    A word that is not known to be run may be an ordinary argument, as in `grep ssh`. So it counts only if its option
    for code follows, with more than a placeholder. For `ssh`, only what follows a host counts then.
    """
    names = [_program_name(word) for word in command]
    first_at: dict[str, int] = {}
    for at, name in enumerate(names):
        if not (name == "ssh" and "rsync" in first_at and _REMOTE_SHELL_OPTION.fullmatch(command[at - 1])):
            first_at.setdefault(name, at)
    last_program = _wrapped_program_at(names)
    for program, at in first_at.items():
        is_run = at <= last_program
        if program == "ssh":
            from_host = list(dropwhile(lambda word: word.startswith("-"), command[at + 1 :]))
            yield from ((program, word, _SPECIAL_TO_SHELL) for word in (command[at + 1 :] if is_run else from_host[1:]))
        for programs, option, special in _RUNS_CODE:
            code = _after(option, program, command[at + 1 :]) if re.fullmatch(programs, program) else None
            if code and (is_run or not _LONE_PLACEHOLDER.fullmatch(code)):
                yield program, code, special


def _program_name(word: str) -> str:
    """Return a word without its folder, unless it is a path such as `./script`, which is the user's own script."""
    folder, _, name = word.rpartition("/")
    return word if name == "script" and not folder.endswith("bin") else name


def _wrapped_program_at(names: Sequence[str]) -> int:
    """Return the position of the first word that is neither a wrapper nor, as it seems, one of a wrapper's own."""
    may_be_value = False
    for at, name in enumerate(names):
        if not (may_be_value or _WRAPPER.fullmatch(name) or (at and _WRAPPERS_ARGUMENT.fullmatch(name))):
            return at
        may_be_value = name == "flock" or (name.startswith("-") and name != "--" and "=" not in name)
    return len(names)


def _after(option: str, program: str, arguments: Sequence[str]) -> str | None:
    """Return the value of a program's option, unless that comes after a script or a command, and so is not its own."""
    operands_left = int(program in _TAKE_OPERAND_FIRST)
    for word, following in pairwise(arguments):
        if re.fullmatch(option, word):
            return following
        if not word.startswith("-") and (operands_left := operands_left - 1) < 0:
            break
    return None
