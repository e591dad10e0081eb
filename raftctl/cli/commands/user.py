"""`user`: the users who may connect to the cluster remotely."""

import shlex
from pathlib import Path
from typing import Any

import click

from raftctl.cli.support import names
from raftctl.cli.support.invocation import Group, Invocation
from statemachine.model.cluster.users import Role


@click.group(cls=Group)
def user() -> None:
    """Add, list and remove remote users."""


@user.command()
@click.argument("name")
@click.option("--role", type=click.Choice([str(role) for role in Role], case_sensitive=False), required=True)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The file to write.")
@click.option(
    "--prefix",
    "prefixes",
    multiple=True,
    metavar="PREFIX",
    help="Limit the user to keys and names with this prefix. Repeatable.",
)
@click.option(
    "--read-prefix", "read_prefixes", multiple=True, metavar="PREFIX", help="The same, for reading only. Repeatable."
)
def add(
    invocation: Invocation,
    name: str,
    role: Any,
    output: Path,
    prefixes: tuple[str, ...],
    read_prefixes: tuple[str, ...],
) -> None:
    """Add a user, and write its credentials, for --credentials.

    A reader reads. A writer also writes keys, takes locks and calls an app's commands. An operator also runs jobs,
    which is running code as the daemon's user. An admin also manages nodes and users.

    A reader or a writer with prefixes can use only the keys, locks and queues under those, and nothing else.
    """
    added = invocation.cluster.users.add(
        name, role=role, output=output, prefixes=prefixes or None, read_prefixes=read_prefixes or None
    )
    invocation.show_message(added, f"Wrote the credentials of {name} to {output}. Keep them secret.")


@user.command("ls")
def list_users(invocation: Invocation) -> None:
    """List the users."""
    found = invocation.cluster.users.list()
    rows = [(u.name, u.role, u.key[:16], _listed(u.prefixes), _listed(u.read_prefixes)) for u in found]
    invocation.show_table(found, ("NAME", "ROLE", "KEY", "PREFIXES", "READ-PREFIXES"), rows)


def _listed(prefixes: tuple[str, ...]) -> str | None:
    return " ".join(map(shlex.quote, prefixes)) or None


@user.command("rm")
@click.argument("name", type=names.USER)
def remove(invocation: Invocation, name: str) -> None:
    """Remove a user. Its credentials stop working at once."""
    invocation.cluster.users.remove(name)
    invocation.show_message({"name": name}, f"Removed {name}.")
