"""The root command. It imports only the module of the subcommand that is run, and turns errors into exit codes."""

import importlib
import logging
import os
import sys
import warnings

import click

from raftctl.cli.support import printing, usage
from raftctl.cli.support.invocation import Command, Group
from statemachine import Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.runtime.platforms import require_linux
from statemachine.version import VERSION

_COMMANDS = {
    "lifecycle": ["bootstrap", "join", "start", "stop"],
    "systemd": ["systemd"],
    "status": ["status", "check"],
    "top": ["top"],
    "node": ["invite", "node", "leader"],
    "config": ["config"],
    "run": ["run"],
    "apply": ["apply", "plan"],
    "job": ["job"],
    "task": ["task"],
    "disk": ["disk"],
    "registry": ["registry", "image"],
    "network": ["network"],
    "kv": ["kv"],
    "lock": ["lock"],
    "locks": ["locks"],
    "queue": ["queue"],
    "app": ["app"],
    "secret": ["secret"],
    "user": ["user"],
    "ca": ["ca"],
    "events": ["events"],
    "ui": ["ui"],
    "snapshot": ["snapshot", "recover"],
    "completion": ["completion"],
}
"""The commands that each module of `commands/` defines, in the order in which `--help` lists them."""
_MODULES = {command: module for module, commands in _COMMANDS.items() for command in commands}
_LINUX_MODULES = {"lifecycle", "systemd", "lock"}
_EXIT_CODES = ((Invalid, 2), (Unavailable, 3), (OutcomeUnknown, 4), (Error, 1))


def _refusing(name: str) -> click.Command:
    """Return a stand-in for a command that needs Linux, whose module cannot even be imported on this system."""
    return Command(
        name,
        callback=lambda _invocation, **_: require_linux(f"`raftctl {name}`"),
        params=[click.Argument(["arguments"], nargs=-1)],
        help="Needs Linux.",
        context_settings={"ignore_unknown_options": True},
    )


class _Root(Group):
    """The group of all commands, which imports a command's module when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        if sys.platform != "linux" and _MODULES[cmd_name] in _LINUX_MODULES:
            return _refusing(cmd_name)
        module = importlib.import_module(f"raftctl.cli.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, message="raftctl %(version)s")
def root() -> None:
    """A replicated control plane: store state and run jobs across machines.

    Run `raftctl bootstrap` on the first machine, and the command that it prints on the others.
    """


def main() -> None:
    """Run the command in `sys.argv`, print any error, and exit with the code for its kind."""
    printing.errors_as_json = False
    logging.getLogger("statemachine").addHandler(logging.NullHandler())  # Commands report problems in their own words.
    warnings.showwarning = lambda message, *_: printing.say(f"warning: {message}")
    try:
        code = root.main(prog_name="raftctl", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        if usage.wants_json(error):
            usage.report(click.UsageError("missing command.", error.ctx))
        else:
            error.show()
        code = 2
    except click.UsageError as error:
        usage.report(error)
        code = 2
    except (click.Abort, KeyboardInterrupt):
        code = 130
    except Error as error:
        printing.error(str(error), error.code)
        code = next(code for kind, code in _EXIT_CODES if isinstance(error, kind))
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            printing.error(error.strerror.lower() if error.strerror and not error.filename else str(error), "os_error")
        # Otherwise Python would flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    sys.exit(code)
