"""`image`: what is in the cluster's own registry."""

import asyncio

import click

import statemachine as sm
from raftctl.cli.support import printing
from raftctl.cli.support.invocation import Group, Invocation, pass_invocation
from raftctl.cli.support.progress import ProgressBar
from statemachine.model.jobs.why import format_size


@click.group(cls=Group)
def image() -> None:
    """Push and list the images in the cluster's registry."""


@image.command()
@click.argument("archive", type=click.Path())
@click.argument("name", metavar="REF")
@pass_invocation
def push(invocation: Invocation, archive: str, name: str) -> None:
    """Load an OCI or Docker archive, or an OCI directory, as cluster.local/NAME:TAG."""
    bar = ProgressBar()

    def tell(sent: int, total: int) -> None:
        bar.draw(name, sent, total, f"{format_size(sent)} of {format_size(total)}")

    async def push_archive() -> sm.ImageInfo:
        async with invocation.connect_async() as cluster:
            return await cluster.images.push(archive, name, on_progress=tell)

    try:
        pushed = asyncio.run(push_archive())
    finally:
        bar.clear()
    invocation.show(pushed, lambda: printing.say(f"Pushed {pushed.name}, as {pushed.digest}."))


@image.command("ls")
@pass_invocation
def list_images(invocation: Invocation) -> None:
    """List the images."""
    with invocation.connect() as cluster:
        found = cluster.images.list()
    rows = [(each.name, each.digest[:19], format_size(each.size)) for each in found]
    invocation.show(found, lambda: printing.table(("NAME", "DIGEST", "SIZE"), rows))
