"""A node's part in a rotation of the CA: it saves each trust document, renews its certificate, and confirms the step.

A manager reads the documents from its replica, and signs them. A runner is sent them by its gateway. A node that missed
a rotation can do neither, because it and the managers no longer accept each other's certificates. So a node that is cut
off asks for the documents without a certificate, and believes only what the managers that it knows have signed.
"""

import asyncio
import contextlib
import os
import pathlib
import random
from collections.abc import Callable

from msgspec.structs import replace

from statemachine.client.rpc import pem_files, trust_chain
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.user_gateways import UserGateways
from statemachine.kernel.errors import Conflict, Error, Invalid, OutcomeUnknown, Rejected, Unavailable
from statemachine.model.cluster import rotation, trust
from statemachine.model.cluster.trust import SignedTrust
from statemachine.node.certificates import NodeCertificates
from statemachine.node.directory import DataDirectory, write_document
from statemachine.protocol.requests.admission import ReadTrust
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.protocol.routes import all_routes
from statemachine.replica.member import Member
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import off_loop
from statemachine.runtime.logs import logger
from statemachine.runtime.threads import LoopThread
from transports.address import Address

_RETRY_PAUSE = 0.2
_CUT_OFF_CHECK, _LONGEST_PAUSE = 1.0, 5.0

Path = str | os.PathLike[str]


async def follow_replica(certificates: NodeCertificates, member: Member) -> None:
    """Do a manager's part for each trust document in its replica, until cancelled."""
    async for _ in member.store.feed.changes(trust.latest, trust.drafts):
        while True:
            with contextlib.suppress(Unavailable, OutcomeUnknown, Rejected):
                await _catch_up(certificates, member)
                break
            await asyncio.sleep(_RETRY_PAUSE)


async def _catch_up(certificates: NodeCertificates, member: Member) -> None:
    store, config, call = member.store, member.config, member.router.call
    if (current := trust.current(store.view)) is None:
        return
    await certificates.adopt_trust(current)
    if config.static_cluster and store.view.get(rotation.peer_secrets, config.static_cluster.secret_hash) is None:
        await call(rotation.note_peer_secret, config.static_cluster.secret_hash)
    for signed in rotation.unsigned_by(store.view, config.key):
        await call(rotation.endorse, signed.trust.fingerprint, certificates.endorse(signed.trust))
    if certificates.trust.step > rotation.step_of(store.view, config.id):
        await call(rotation.confirm, config.id, await certificates.await_step())


async def follow_gateway(certificates: NodeCertificates, caller: Caller) -> None:
    """Do a runner's part for each trust document that its gateway sends, until cancelled."""
    patient, backoff = caller.options(timeout=3600), Backoff(_RETRY_PAUSE, _LONGEST_PAUSE)
    unaccepted: list[SignedTrust] = []
    while True:
        after = max([certificates.trust.serial, *(each.trust.serial for each in unaccepted)])
        try:
            if certificates.trust.step:
                await patient.request(runner_command(rotation.confirm, await certificates.await_step()))
            offered = unaccepted + await patient.request(ReadTrust(after, await_step=0))
        except Error:  # A gateway of release 0.1 does not know the request.
            await asyncio.sleep(next(backoff))
            continue
        await certificates.adopt_trust(trust_chain.follow(certificates.trust, offered, from_gateway=True))
        unaccepted = [each for each in offered if each.trust.serial > certificates.trust.serial][-trust.KEPT :]
        backoff.reset()


async def follow_when_cut_off(
    certificates: NodeCertificates, is_cut_off: Callable[[], bool], managers: Callable[[], list[Address]]
) -> None:
    """While this node has no link to the cluster, keep asking the managers whether it has missed a rotation."""
    backoff = Backoff(_CUT_OFF_CHECK, _LONGEST_PAUSE)
    while True:
        await asyncio.sleep(next(backoff))
        if not is_cut_off():
            certificates.trust_error = None
            backoff.reset()
            continue
        addresses = managers()
        with contextlib.suppress(Unavailable):
            _, documents = await trust_chain.fetch(random.sample(addresses, len(addresses)), certificates.trust.serial)
            reached = trust_chain.follow(certificates.trust, documents)
            if reached.step > certificates.trust.step:
                await certificates.adopt_trust(reached)
                certificates.trust_error = None
            if trust_chain.is_out_of_reach(reached, documents) and not certificates.trust_error:
                certificates.trust_error = f"{trust_chain.advice('this node')}, while this node is stopped"
                logger.warning("cannot follow a rotation of the CA", cause=certificates.trust_error)


async def trust_ca_async(
    fingerprint: str,
    data_dir: Path | None = None,
    *,
    credentials: Path | None = None,
    pem: Path | None = None,
    manager: str | None = None,
) -> str:
    """Make a stopped node or a user's files trust the CA that has this fingerprint. Returns the cluster's ID.

    This is for those that cannot verify a rotation by themselves. The fingerprint must come from `ca.status()` on the
    cluster, by a route that you trust. `pem` is a folder that `users.add` wrote, and needs the address of a `manager`.
    """
    if not all(isinstance(path, str | os.PathLike | None) for path in (data_dir, credentials, pem)):
        raise Invalid("a data directory, credentials and a folder of PEM files are given as paths")
    if sum(path is not None for path in (data_dir, credentials, pem)) > 1:
        raise Invalid("give only one of a data directory, credentials and a folder of PEM files")
    if (pem is None) != (manager is None):
        raise Invalid("give a folder of PEM files together with a manager's address, which those files do not hold")
    if pem is not None:
        try:
            address = Address.parse(str(manager))
        except ValueError as error:
            raise Invalid(f"that is not a manager's address: {error}") from None
        return (await pem_files.renew(pathlib.Path(pem), fingerprint, address)).cluster
    if data_dir is None and (credentials or os.environ.get("RAFTCTL_CREDENTIALS")):
        return (await UserGateways(credentials).trust(fingerprint)).cluster
    directory = DataDirectory(data_dir)
    directory.require_node()
    if directory.is_in_use():
        raise Conflict(f"the node in {directory.path} is running.\nStop it first.", code="directory_in_use")
    with directory.locked():
        node = directory.require_node()
        others = {manager: address for manager, address in node.managers.items() if manager != node.id}
        _, found = await trust_chain.vouched_for(all_routes(others, node.dialled), fingerprint)
        if found.cluster != node.cluster_id:
            raise Conflict(f"that fingerprint is of another cluster than the node in {directory.path}")
        try:
            await off_loop(write_document, directory.node_file, replace(node, **node.changes_to_trust(found)))
        except OSError as error:
            raise Invalid(f"cannot write {directory.node_file}: {error.strerror}") from None
    return found.cluster


def trust_ca(
    fingerprint: str,
    data_dir: Path | None = None,
    *,
    credentials: Path | None = None,
    pem: Path | None = None,
    manager: str | None = None,
) -> str:
    """The blocking form of `trust_ca_async`."""
    with contextlib.closing(LoopThread()) as thread:
        return thread.run(
            lambda: trust_ca_async(fingerprint, data_dir, credentials=credentials, pem=pem, manager=manager)
        )
