"""`locks`: see who holds locks, semaphores and elections, and revoke a holder."""

import click

from raftctl.cli.support.invocation import Group, Invocation


@click.group(cls=Group)
def locks() -> None:
    """See who holds locks, semaphores and elections, and revoke a holder."""


@locks.command("ls")
@click.argument("prefix", default="")
def list_locks(invocation: Invocation, prefix: str) -> None:
    """List the locks in use whose names begin with PREFIX, each with its oldest holder."""
    found = invocation.cluster.locks.list(prefix)
    rows = []
    for lock in found:
        oldest = [(each.token, each.user, each.host, each.pid, each.since) for each in lock.holders[:1]]
        rows.append((lock.name, len(lock.holders), len(lock.waiters), *(oldest[0] if oldest else [None] * 5)))
    invocation.show_table(found, ("NAME", "HOLDERS", "WAITERS", "TOKEN", "USER", "HOST", "PID", "SINCE"), rows)


@locks.command()
@click.argument("name")
def inspect(invocation: Invocation, name: str) -> None:
    """Show the holders of the lock NAME, and then its waiters in order."""
    lock = invocation.cluster.locks.inspect(name)
    rows = [
        (
            "waiting" if each.token is None else "revoked" if each.revoked else "holding",
            *(each.token, each.shared, each.user, each.host, each.pid, each.since, each.value),
        )
        for each in (*lock.holders, *lock.waiters)
    ]
    invocation.show_table(lock, ("STATE", "TOKEN", "SHARED", "USER", "HOST", "PID", "SINCE", "VALUE"), rows)


@locks.command()
@click.argument("name")
@click.option("--token", type=int, metavar="N", help="The holder's token, so that no later one is revoked by mistake.")
def revoke(invocation: Invocation, name: str, token: int | None) -> None:
    """Stop the renewals of the holder of the lock NAME.

    The next waiter gets the lock once the holder has released it, or its TTL has run out.
    """
    token = invocation.cluster.locks.revoke(name, token=token)
    message = f"Revoked token {token} of the lock {name!r}. It passes on when its holder stops or its TTL runs out."
    invocation.show_message({"name": name, "token": token}, message)
