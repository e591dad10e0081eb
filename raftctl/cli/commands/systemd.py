"""`systemd`: installing the units that run this machine's node."""

import shlex
import sys
from pathlib import Path

import click

from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Group, Invocation
from raftctl.daemon.systemd import units


@click.group(cls=Group)
def systemd() -> None:
    """Run this machine's node under systemd."""


@systemd.command()
@click.option(
    "--run-as",
    metavar="USER",
    help="The node's user (the data directory's owner, or else raftctl). Containers need root.",
)
@click.option("--output", metavar="DIR", type=click.Path(file_okay=False), help="Write the units here instead.")
@click.option("--force", is_flag=True, help="Also replace units that this command did not write.")
def install(invocation: Invocation, run_as: str | None, output: str | None, force: bool) -> None:
    """Write the units that run this node and, at shutdown, stop its tasks.

    As root, this writes system units. As any other user, it writes units for that user's own service manager. It
    creates the data directory if that is missing, and starts nothing.
    """
    directory = invocation.local().directory
    done = units.install(directory.path, run_as, Path(output).absolute() if output else None, force=force)
    if done.is_system and not units.can_start(done.user):
        printing.say(
            f"warning: {done.user} cannot run raftctl with {sys.executable}, so the units will fail.\n"
            "Install raftctl where every user can read it, such as in /opt/raftctl, and run this command from there."
        )
    systemctl = "systemctl" if done.is_system else "systemctl --user"
    steps = [f"{systemctl} daemon-reload", f"{systemctl} enable raftctl", f"{systemctl} restart raftctl"]
    if not done.is_system:
        steps.insert(0, "loginctl enable-linger")
    if directory.is_in_use():
        steps.insert(-1, shlex.join(["raftctl", "-d", str(directory.path), "stop"]))
    condition = "Run" if directory.node() else f"Once the node has been set up as {done.user}, run"
    invocation.show_message(
        {"changed": done.changed, "files": [str(path) for path in done.files], "user": done.user},
        f"{' and '.join(units.NAMES)} in {done.files[0].parent} run the node in {directory.path} as {done.user}.\n"
        + "\n  ".join([f"{condition}:", *steps]),
    )
