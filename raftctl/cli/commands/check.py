"""`check`: do the managers hold the same state?"""

import click

from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Command, Invocation, pass_invocation


@click.command(cls=Command)
@pass_invocation
def check(invocation: Invocation) -> int:
    """Compare the managers' state digests at one log index."""
    with invocation.connect() as cluster:
        found = cluster.check()
    invocation.show(found, lambda: printing.table(("MANAGER", "DIGEST"), found.digests.items()))
    silent = [name for name, digest in found.digests.items() if digest is None]
    if len(set(found.digests.values()) - {None}) > 1:
        printing.error(f"the managers' states differ at index {found.index}")
    elif silent:
        printing.error(f"no digest came from {', '.join(silent)}. The others agree at index {found.index}.")
    elif not invocation.wants_json:
        printing.say(f"The managers agree at index {found.index}.")
    return 0 if found.consistent else 1
