"""`ca`: the cluster's certificate authority."""

import time

import click

import statemachine as sm
from raftctl.cli.support import printing, values
from raftctl.cli.support.invocation import Group, Invocation
from statemachine.client.rpc import credentials
from statemachine.model.cluster.rotation import listed

_QUIET = 1.0
"""The seconds for which a rotation may run before the nodes that it waits for are printed."""


@click.group(cls=Group)
def ca() -> None:
    """Show and replace the cluster's certificate authority."""


@ca.command()
@click.option("--timeout", type=values.DURATION, help="Stop waiting after this long. The rotation goes on.")
def rotate(invocation: Invocation, timeout: float | None) -> None:
    """Replace the CA, and wait until every live node has a new certificate.

    Afterwards the old CA's key, which is on former managers' disks and in backups, gets nobody in. Tasks and clients
    keep running. Remove any manager that you no longer trust first, or it is sent the new key.
    """
    began, shown = time.monotonic(), [""]

    def on_progress(found: sm.CaInfo) -> None:
        if (awaited := listed(found.waiting_for)) not in ("", shown[0]) and time.monotonic() - began > _QUIET:
            printing.say(f"Waiting for {awaited}.")
            shown[0] = awaited

    _prepare_own_credentials(invocation)
    try:
        found = invocation.cluster.ca.rotate(timeout=timeout, on_progress=on_progress)
    except KeyboardInterrupt:
        printing.say("A rotation that has begun goes on. See `raftctl ca status`.")
        raise
    done = (
        "The cluster has a new CA, and no longer trusts the old one.\n"
        "Save a new backup: an earlier one would bring the old CA back. "
        "Earlier join codes, and any secret for --peers, no longer admit a node."
    )
    invocation.show_message(found, "\n".join([done, *_advice(found)]))


@ca.command()
def status(invocation: Invocation) -> None:
    """Show whether a rotation is under way, and who has not followed the last one."""
    found = invocation.cluster.ca.status()
    awaited = f", waiting for {listed(found.waiting_for)}" * bool(found.waiting_for)
    fields = {
        "cluster": found.cluster_id,
        "rotations": found.generation,
        "rotating": f"yes{awaited}" if found.rotating else "no",
        "fingerprint": found.fingerprint,
    }
    invocation.show_table(found, (), fields.items())
    if not invocation.wants_json:
        for line in _advice(found):
            printing.say(line)


@ca.command()
@click.argument("fingerprint")
@click.option("--pem", type=values.PATH, metavar="DIR", help="Renew the files that `user add --pem` wrote.")
@click.option("--manager", metavar="HOST:PORT", help="With --pem, a manager's address, as `node ls` shows it.")
def trust(invocation: Invocation, fingerprint: str, pem: str | None, manager: str | None) -> None:
    """Make a user's files or a stopped node trust the CA that `ca status` shows FINGERPRINT for.

    This is only for those that cannot follow a rotation by themselves.
    """
    if pem or manager:
        cluster_id = sm.trust_ca(
            fingerprint, invocation.data_dir, credentials=invocation.credentials, pem=pem, manager=manager
        )
        done = f"Renewed the certificates in {pem}. Restart the programs that use them."
        invocation.show_message({"cluster_id": cluster_id}, done)
        return
    subject = credentials.load(invocation.credentials).name if invocation.remote else None
    cluster_id = sm.trust_ca(fingerprint, invocation.data_dir, credentials=invocation.credentials)
    subject = subject or f"The node in {invocation.directory.path}"
    invocation.show_message({"cluster_id": cluster_id}, f"{subject} now trusts the cluster's CA.")


def _prepare_own_credentials(invocation: Invocation) -> None:
    """Let the caller's file follow the rotation if it could not, while its connection still vouches for the CA."""
    if invocation.remote and (path := credentials.load(invocation.credentials).path):
        found, own = invocation.cluster.ca.status(), credentials.read(path)
        if own.trust is None or own.user in found.users_stranded:
            sm.trust_ca(found.fingerprint, credentials=path)


def _advice(found: sm.CaInfo) -> list[str]:
    """Return what to do about each group of nodes and users that has not followed."""
    groups = (
        (
            found.nodes_behind,
            "These nodes still trust an old CA: {}.\n"
            "  Start each one, and it follows. If its disk may be in other hands, run `raftctl node rm` for it now.",
        ),
        (
            found.users_behind,
            "These users' credentials files still trust an old CA: {}.\n"
            "  Each follows when raftctl 0.2 or later next uses it, if the file can be written.",
        ),
        (
            found.users_stranded,
            "These users' credentials files cannot follow a rotation by themselves: {}.\n"
            f"  For each, run `raftctl --credentials FILE ca trust {found.fingerprint}`.",
        ),
        (
            found.pem_users_behind,
            "These users' PEM files are from before the last rotation, and must be renewed: {}.\n"
            f"  For each, run `raftctl ca trust {found.fingerprint} --pem DIR --manager HOST:PORT`, "
            "and restart the programs that use them.",
        ),
        (
            sorted(set(found.pem_users) - set(found.pem_users_behind)),
            "These users have PEM files, which the next rotation will lock out until they are renewed: {}.",
        ),
    )
    return [text.format(", ".join(names)) for names, text in groups if names]
