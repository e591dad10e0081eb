"""`events`: the cluster's log of recent events."""

import click
import msgspec

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Command, Invocation


@click.command(cls=Command)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events. In JSON, each event is one line.")
def events(invocation: Invocation, follow: bool) -> None:
    """Show the cluster's recent history: elections, nodes, jobs, disks and warnings."""
    if invocation.wants_json and not follow:
        printing.json(list(invocation.cluster.events()))
        return
    for event in invocation.cluster.events(follow=follow):
        print(msgspec.json.encode(event).decode() if invocation.wants_json else _line(event), flush=follow)


def _line(event: sm.Event) -> str:
    user = f" (by {event.user})" if event.user else ""
    return printing.escaped(f"{event.time:%Y-%m-%dT%H:%M:%SZ}  {event.kind:9}  {event.subject} {event.message}{user}")
