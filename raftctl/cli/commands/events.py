"""`events`: the cluster's log of recent events."""

from typing import get_args

import click
import msgspec

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Command, Invocation
from statemachine.model.events import Kind


@click.command(cls=Command)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events. In JSON, each event is one line.")
@click.option("--since", metavar="TIME", help="Only events after this time, such as 2030-01-31T09:00Z, or 2h for ago.")
@click.option("--kind", type=click.Choice(get_args(Kind)), help="Only events of this kind.")
@click.option("--subject", metavar="NAME", help="Only events about this job, node or disk.")
def events(invocation: Invocation, follow: bool, since: str | None, kind: str | None, subject: str | None) -> None:
    """Show the cluster's recent history: elections, nodes, jobs, disks and warnings."""
    found = invocation.cluster.events(follow=follow, since=since, kind=kind, subject=subject)
    if invocation.wants_json and not follow:
        printing.json(list(found))
        return
    for event in found:
        print(msgspec.json.encode(event).decode() if invocation.wants_json else _line(event), flush=follow)


def _line(event: sm.Event) -> str:
    user = f" (by {event.user})" if event.user else ""
    return printing.escaped(f"{event.time:%Y-%m-%dT%H:%M:%SZ}  {event.kind:9}  {event.subject} {event.message}{user}")
