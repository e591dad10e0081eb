"""The options that every command takes, before or after its name, and what they select."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import click

import statemachine as sm
from raftctl.cli import printing
from raftctl.cli.values import DURATION, PATH
from statemachine.directory import DataDirectory


@dataclass
class Invocation:
    data_dir: str | None = None
    credentials: str | None = None
    format: str = "text"
    request_timeout: float = 10.0

    @property
    def directory(self) -> DataDirectory:
        return DataDirectory(self.data_dir)

    @property
    def wants_json(self) -> bool:
        return self.format == "json"

    @property
    def remote(self) -> str | None:
        """The credentials to use, unless a local node was named."""
        if self.data_dir and self.credentials:
            raise sm.Invalid("give --data-dir or --credentials, not both")
        return None if self.data_dir else self.credentials or os.environ.get("RAFTCTL_CREDENTIALS") or None

    def connect(self) -> sm.Cluster:
        self._require_running()
        return sm.connect(self.data_dir, credentials=self.remote, timeout=self.request_timeout)

    def connect_async(self) -> sm.AsyncCluster:
        self._require_running()
        return sm.connect_async(self.data_dir, credentials=self.remote, timeout=self.request_timeout)

    def local(self) -> "Invocation":
        """For a command that acts on this machine's node."""
        if self.credentials:
            raise sm.Invalid("this command acts on this machine's node, so it takes --data-dir and not --credentials")
        return replace(self, data_dir=str(self.directory.path))

    def show(self, document: object, as_text: Callable[[], object]) -> None:
        """Print a result in the format that was asked for."""
        if self.wants_json:
            printing.json(document)
        else:
            as_text()

    def _require_running(self) -> None:
        """A library may wait for a node to start. Someone at a terminal wants to know at once."""
        directory = self.directory
        if not self.remote and not directory.is_in_use():
            advice = "Run `raftctl start`" if directory.node() else "Run `raftctl bootstrap` or `raftctl join`"
            raise sm.Unavailable(f"no node is running in {directory.path}.\n{advice}, or pick another with --data-dir.")


pass_invocation = click.make_pass_decorator(Invocation, ensure=True)


def _remember(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value is not None and option.name:
        setattr(ctx.find_root().ensure_object(Invocation), option.name, value)
        ctx.obj = ctx.find_root().obj


def _remember_timeout(ctx: click.Context, option: click.Parameter, value: float | None) -> None:
    if value == 0:
        raise click.BadParameter("it must be above zero")
    _remember(ctx, option, value)


def _common_options() -> list[click.Parameter]:
    def option(*names: str, **details: Any) -> click.Option:
        return click.Option(names, expose_value=False, **{"callback": _remember, **details})

    return [
        option("-d", "--data-dir", type=PATH, metavar="DIR", help="The local node's directory. Also RAFTCTL_DATA_DIR."),
        option("--credentials", type=PATH, metavar="FILE", help="Use a remote cluster. Also RAFTCTL_CREDENTIALS."),
        option("--format", type=click.Choice(["text", "json"], case_sensitive=False), help="How to print the result."),
        option(
            "--request-timeout",
            type=DURATION,
            callback=_remember_timeout,
            help="How long a request waits through an election (10s).",
        ),
    ]


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += _common_options()


class Group(Command, click.Group):
    command_class = Command
