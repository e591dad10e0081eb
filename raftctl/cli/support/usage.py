"""Error messages for mistyped command lines, with suggestions."""

import itertools
import sys

import click

from raftctl.cli.support import printing
from statemachine.client.suggestions import intended

_SYNONYMS = {
    **dict.fromkeys(("list", "ps"), "ls"),
    **dict.fromkeys(("remove", "delete", "del"), "rm"),
    **dict.fromkeys(("show", "describe", "status"), "inspect"),
    **dict.fromkeys(("cancel", "kill"), "job stop"),
    **dict.fromkeys(("up", "deploy"), "apply"),
    **dict.fromkeys(("restart", "retry"), "job rerun"),
    "set": "put",
    "init": "bootstrap",
    "submit": "run",
    "backup": "save",
}
"""Other tools' names for raftctl's commands. They are only suggested, so that each command has one name."""
_MAX_SUGGESTIONS = 3


def no_such_command(ctx: click.Context, word: str) -> str:
    """Return the message for an unknown command, with the commands that were probably meant."""
    known = _paths_by_name(ctx)
    if word in _SYNONYMS:
        paths = [path for each in known.values() for path in each if path.endswith((f" {_SYNONYMS[word]}", f" {word}"))]
    else:
        paths = known.get(intended(word, known) or "", [])
    meant = " or ".join(f"`{path}`" for path in paths[:_MAX_SUGGESTIONS])
    return f"there is no command {word!r}." + f" Did you mean {meant}?" * bool(meant)


def report(error: click.UsageError) -> None:
    """Print click's error as one sentence in raftctl's style, followed by the command that shows the help."""
    if isinstance(error, click.NoSuchOption) and error.ctx:
        options = [name for each in error.ctx.command.get_params(error.ctx) for name in each.opts if name[:2] == "--"]
        meant = intended(error.option_name, options)  # click's own suggestions include names that only look alike.
        error = click.NoSuchOption(error.option_name, possibilities=[meant] if meant else None, ctx=error.ctx)
    message = " ".join(line.strip() for line in error.format_message().splitlines())
    message = message[:1].lower() + message[1:] + "." * (not message.endswith((".", "?")))
    if isinstance(error, click.NoSuchOption):
        if error.option_name in ("--json", "-o"):
            message = f"no such option {error.option_name!r}. Did you mean `--format json`?"
        elif error.ctx and error.ctx.command.name == "lock":
            message += " If it is COMMAND's, put -- before COMMAND."
    printing.errors_as_json = wants_json(error)
    printing.error(f"{message}\nRun `{error.ctx.command_path if error.ctx else 'raftctl'} --help`.", "usage")


def wants_json(error: click.UsageError) -> bool:
    """Return whether a mistyped command line has `--format json`, also if parsing stopped before that option."""
    if error.ctx and not isinstance(error.ctx.command, click.Group) and error.ctx.get_parameter_source("format"):
        return printing.errors_as_json
    words = (part for word in itertools.takewhile("--".__ne__, sys.argv) for part in word.split("=", 1))
    formats = [value.lower() for option, value in itertools.pairwise(words) if option == "--format"]
    return formats[-1:] == ["json"]


def _paths_by_name(ctx: click.Context) -> dict[str, list[str]]:
    """Return the full commands to suggest for each name.

    A group's own commands come first. A subgroup adds some top-level commands, and the root adds every subcommand.
    """
    own = {name: [f"{ctx.command_path} {name}"] for name in _commands(ctx, ctx.command)}
    if ctx.parent:
        return {name: [f"raftctl {name}"] for name in ("run", "apply", "plan", "invite", "join")} | own
    others = {"version": ["raftctl --version"]}
    for noun, command in _commands(ctx, ctx.command).items():
        for name in _commands(ctx, command):
            others.setdefault(name, []).append(f"raftctl {noun} {name}")
    return others | {name: paths + others.get(name, []) for name, paths in own.items()}


def _commands(ctx: click.Context, group: click.Command | None) -> dict[str, click.Command | None]:
    if not isinstance(group, click.Group):
        return {}
    return {name: group.get_command(ctx, name) for name in group.list_commands(ctx)}
