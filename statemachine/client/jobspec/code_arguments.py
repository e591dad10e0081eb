"""Refuses an item or a value that would change the code in an argument of `python -c`, `ssh` and the like.

The cluster refuses any placeholder in a shell string. These other programs are checked only here, against the values
themselves, so that `python -c 'print({} ** 2)'` still takes numbers.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

from statemachine.model import parameters, path_parts
from statemachine.model.jobs.spec import PLACEHOLDER, BadField
from statemachine.model.texts import quoted

_SPECIAL_TO_SHELL = re.compile(r"[^\w@%+=:,./\x80-\U0010ffff-]")
_SHELL_OPTION = r"-[a-z]*c|--command"
_QUOTING = r"""'"\\\n\r"""


class _Interpreter(NamedTuple):
    """A program that takes code after an option. Its name and its options are given as regular expressions."""

    name: str
    special: re.Pattern[str]
    """Matches what changes the meaning of a string in the code."""
    code_option: str
    value_option: str
    """Matches the other options that take the next argument as their value."""
    operands: int = 0
    """How many arguments, such as a user or a file, may come among the options."""
    ends_at_code: bool = False
    """Whether the arguments after the code are the code's own, even if they look like options."""


_INTERPRETERS = (
    _Interpreter(r"su|runuser", _SPECIAL_TO_SHELL, _SHELL_OPTION, r"-[a-z]*[gGsw]|--(shell|(supp-)?group)", operands=1),
    _Interpreter(r"flock", _SPECIAL_TO_SHELL, _SHELL_OPTION, r"-[a-z]*[wE]|--(timeout|wait|conflict-.*)", operands=1),
    _Interpreter(r"script", _SPECIAL_TO_SHELL, _SHELL_OPTION, r"-[a-z]*[BEImoOT]|--(echo|log[a-z-]+)", operands=1),
    _Interpreter(
        r"env", _SPECIAL_TO_SHELL, r"-[iv]*S|--split-string", r"-[iv]*[uC]|--unset|--chdir", ends_at_code=True
    ),
    _Interpreter(
        r"(python|pypy)[0-9.]*",
        re.compile(f"[{_QUOTING}]"),
        r"-[bBdEiIOPqRsSuvx]*c",
        r"-[bBdEiIOPqRsSuvx]*[WX]|--check-hash-based-pycs",
        ends_at_code=True,
    ),
    _Interpreter(r"Rscript", re.compile(f"[{_QUOTING}]"), r"-e", r"-g"),
    _Interpreter(r"perl", re.compile(f"[{_QUOTING}`$@]"), r"-[a-z0-9]*[eE]", r"-[a-z]*I"),
    _Interpreter(r"ruby", re.compile(f"[{_QUOTING}`]|#[{{$@]"), r"-[a-z0-9]*e", r"-[a-z]*[CEIr]|--(en|dis)able"),
    _Interpreter(
        r"node",
        re.compile(f"[{_QUOTING}`$]"),
        r"-p?e|-p|--eval|--print",
        r"-[Cr]|--(require|import|(experimental-)?loader|conditions|input-type|env-file)",
    ),
    _Interpreter(
        r"julia",
        re.compile(f"[{_QUOTING}`$]"),
        r"-[a-z]*[eE]|--eval|--print",
        r"-[CHJLOpt]|--(threads|procs|load|sysimage)",
    ),
)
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
    checked = set()
    for program, code, special in _code_in(command):
        placeholder = PLACEHOLDER if PLACEHOLDER in code else path_parts.first_in([code])
        if placeholder and special not in checked:
            checked.add(special)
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
    last_program = _wrapped_program_at(names)
    if (at := _ssh_at(names)) is not None:
        from_host = list(dropwhile(lambda word: word.startswith("-"), command[at + 1 :]))
        words = command[at + 1 :] if at <= last_program else from_host[1:]
        yield from (("ssh", word, _SPECIAL_TO_SHELL) for word in words)
    for at, interpreter, code in _interpreted(command, names):
        if at <= last_program or not _LONE_PLACEHOLDER.fullmatch(code):
            yield names[at], code, interpreter.special


def _program_name(word: str) -> str:
    """Return a word without its folder, unless it is an option, an assignment, or the user's own `./script`."""
    folder, _, name = word.rpartition("/")
    return word if re.match(r"-|\w+=", word) or (name == "script" and not folder.endswith("bin")) else name


def _wrapped_program_at(names: Sequence[str]) -> int:
    """Return the position of the first word that is neither a wrapper nor, as it seems, one of a wrapper's own."""
    may_be_value = False
    for at, name in enumerate(names):
        if not (may_be_value or _WRAPPER.fullmatch(name) or (at and _WRAPPERS_ARGUMENT.fullmatch(name))):
            return at
        may_be_value = name == "flock" or (name.startswith("-") and name != "--" and "=" not in name)
    return len(names)


def _ssh_at(names: Sequence[str]) -> int | None:
    """Return the position of the first `ssh` that is not `rsync`'s remote shell."""
    is_rsync = False
    for at, name in enumerate(names):
        if name == "ssh" and not (is_rsync and _REMOTE_SHELL_OPTION.fullmatch(names[at - 1])):
            return at
        is_rsync = is_rsync or name == "rsync"
    return None


def _interpreted(command: Sequence[str], names: Sequence[str]) -> Iterator[tuple[int, _Interpreter, str]]:
    """Yield each argument that is code, after the position of its interpreter and that interpreter.

    Every word that names an interpreter is followed through its options, which end at its script or command.
    """
    reading: dict[_Interpreter, tuple[int, int]] = {}  # Each one's position, and how many more operands it may take.
    for at, (previous, word) in enumerate(pairwise(["", *command])):
        for each, (start, operands_left) in list(reading.items()):
            option = re.match(each.code_option, word)
            if re.fullmatch(each.code_option, previous) or (option and option.end() < len(word)):
                yield start, each, word
                if each.ends_at_code:
                    del reading[each]
            elif not (word.startswith("-") or re.fullmatch(each.value_option, previous)):
                reading[each] = start, operands_left - 1
                if not operands_left:
                    del reading[each]
        for each in _INTERPRETERS:
            if re.fullmatch(each.name, names[at]):
                reading.setdefault(each, (at, each.operands))
