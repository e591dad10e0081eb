"""`raftctl`: finds the subcommand, loading only its module, and turns errors into exit codes."""

import importlib
import os
import sys

import click

from raftctl.cli.support import printing, usage
from raftctl.cli.support.invocation import Group
from statemachine import Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.version import VERSION

_MODULES = {
    "bootstrap": "lifecycle",
    "join": "lifecycle",
    "start": "lifecycle",
    "stop": "lifecycle",
    "status": "status",
    "invite": "node",
    "node": "node",
    "leader": "node",
    "config": "config",
    "run": "run",
    "apply": "apply",
    "plan": "apply",
    "job": "job",
    "task": "task",
    "disk": "disk",
    "registry": "registry",
    "image": "registry",
    "network": "network",
    "kv": "kv",
    "lock": "lock",
    "secret": "secret",
    "user": "user",
    "events": "events",
    "check": "status",
    "snapshot": "snapshot",
    "recover": "snapshot",
    "completion": "completion",
}
_EXIT_CODES = ((Invalid, 2), (Unavailable, 3), (OutcomeUnknown, 4), (Error, 1))


class _Root(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"raftctl.cli.commands.{_MODULES[cmd_name]}"), cmd_name
        )
        return command


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, message="raftctl %(version)s")
def root() -> None:
    """A replicated control plane: store state and run jobs across machines.

    Run `raftctl bootstrap` on the first machine, and the command that it prints on the others.
    """


def main() -> None:
    printing.errors_as_json = False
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the exit would try to flush it again.
        code = 1
    sys.exit(code)
