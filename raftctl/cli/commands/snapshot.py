"""`snapshot` and `recover`: backups, and continuing after the quorum is lost permanently."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import click

import statemachine as sm
from raftctl.cli.support import printing, values
from raftctl.cli.support.invocation import Command, Group, Invocation, how_to_start, require_node
from raftctl.daemon import apps
from raftctl.daemon.apps import AppSource

if TYPE_CHECKING:
    from statemachine.node.bootstrap import RestoreResult

_hold = click.option("--hold", type=values.DURATION, default="5m", help="Grant no lock or lease for this long (5m).")
_app = click.option("--app", type=values.APP, help="The App whose tables and commands are in the state.")


@click.group(cls=Group)
def snapshot() -> None:
    """Back up the cluster's state, and restore it."""


@snapshot.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def save(invocation: Invocation, file: Path) -> None:
    """Write a backup to FILE. It holds the cluster's keys: keep it secret."""
    size = invocation.cluster.save_snapshot(file)
    invocation.show_message({"file": str(file), "size": size}, f"Saved {size:,} bytes to {file}.")


@snapshot.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--name", metavar="NAME", help="The new node's name (the host name).")
@_hold
@_app
def restore(invocation: Invocation, file: Path, name: str | None, hold: float, app: AppSource | None) -> None:
    """Prepare an empty data directory from a backup, as the only manager of a new cluster."""
    from statemachine.node import bootstrap

    directory = invocation.local().directory
    if directory.is_in_use():
        raise sm.Conflict(
            f"a node is running in {directory.path}.\nRestore into an empty directory.", code="node_running"
        )
    with directory.locked():
        result = asyncio.run(bootstrap.restore(directory, file, name, hold, apps.load(directory, app)))
        apps.remember(directory, app)
    _report(invocation, result, hold, "Restored the state", "Writes made after the backup are not in it.")


@click.command(cls=Command)
@_hold
@_app
@click.option(
    "--accept-new-results",
    is_flag=True,
    help="Go on even if a command in the log now gives another result than the one that was acknowledged.",
)
def recover(invocation: Invocation, hold: float, app: AppSource | None, accept_new_results: bool) -> None:
    """Make this stopped manager the only one, after the quorum is lost for good.

    Writes that had not reached this node are lost. If any other manager can still be started, start it instead.
    """
    from statemachine.node import bootstrap

    directory = invocation.local().directory
    node = require_node(directory)
    if directory.is_in_use():
        raise sm.Conflict(f"{node.name} is running.\nRun `raftctl stop` first.", code="node_running")
    with directory.locked():
        directory.check_not_halted()
        loaded = apps.load(directory, app)
        result = asyncio.run(bootstrap.recover(directory, node, hold, loaded, accept_new_results=accept_new_results))
    warning = "Writes that the other managers had acknowledged, and that had not reached this one, may be lost."
    _report(invocation, result, hold, "Recovered this node's state", warning)


def _report(invocation: Invocation, result: "RestoreResult", hold: float, done: str, warning: str) -> None:
    invocation.show_message(result._asdict(), f"{done}, at index {result.applied_index}.")
    printing.say(f"warning: {warning}")
    if removed := ", ".join(result.removed_nodes):
        advice = "Run `raftctl stop --kill-tasks` on each, and delete their data before they join again."
        printing.say(f"No longer in the cluster: {removed}. {advice}")
    if stranded := ", ".join(f"disks/{volume} on {node}" for volume, node in result.stranded_volumes.items()):
        printing.say(f"warning: Their data has the only copy of some disks, so save these first: {stranded}.")
    if stopped := ", ".join(result.stopped_jobs):
        printing.say(f"Stopped, because some of their slots may have run since: {stopped}.")
    if hold:
        printing.say(f"No lock or lease is granted for {printing.duration(hold)}, so that earlier holders run out.")
    start = how_to_start(invocation.directory)
    printing.say(f"{start}, then `raftctl invite` for each new manager. Runners come back by themselves.")
