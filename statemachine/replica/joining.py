"""The joiner's side of a join. The secret goes only to a manager of the cluster that the code names."""

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable
from functools import partial

from statemachine import files
from statemachine.concurrency import running
from statemachine.directory import DataDirectory, NodeFile
from statemachine.kernel.errors import Conflict, Denied, Error, OutcomeUnknown, Rejected, Unavailable
from statemachine.model import nodes
from statemachine.model.enrolment import Applicant
from statemachine.protocol import greeting, requests
from statemachine.protocol.join_code import JoinCode
from statemachine.replica import genesis
from statemachine.replica.endpoint import Endpoint
from transports import certificates, tls
from transports.address import Address
from transports.channel import Channel

_RETRY_PAUSE = 0.2


async def join(
    directory: DataDirectory, endpoint: Endpoint, name: str | None, peer: Address, code: JoinCode, timeout: float
) -> None:
    """Enrol, and prepare the directory. If this is cut off, the same call works again, for the same node."""
    try:
        authority = await _fetch_authority(peer, code)
        await apply(directory, endpoint, name, peer, partial(_enrol, peer, authority, code, timeout))
    except Error as error:
        raise type(error)(f"cannot join {peer}: {error}") from None


async def apply(
    directory: DataDirectory,
    endpoint: Endpoint,
    name: str | None,
    peer: Address,
    enrol: Callable[[Applicant], Awaitable[requests.Admission]],
) -> None:
    """The key is on disk before it is enrolled, and stays there while the outcome is unknown."""
    resumed = directory.key.exists()
    directory.begin_setup()
    try:
        if not resumed:
            files.replace(directory.key, certificates.new_key())
        key = directory.key.read_bytes()
        who = genesis.node_id(key), certificates.key_fingerprint(key)
        applicant = Applicant(*who, endpoint.address(peer), name or genesis.default_name(), name is not None)
        admission = await enrol(applicant)
    except (Rejected, Unavailable):
        if not resumed:
            directory.abandon_setup()
        raise
    genesis.set_up_files(directory, key, certificates.Authority(*admission.authority)).close()
    place = applicant.address, endpoint.listen, endpoint.advertise
    directory.finish_setup(NodeFile(applicant.id, admission.name, admission.incarnation, *place, admission.managers))


async def require_same_cluster(directory: DataDirectory, peer: Address, code: JoinCode | None) -> None:
    """For a directory that holds a node: it must be of the cluster that the code names, or else that the peer is in."""
    own = directory.authority_certificate.read_bytes()
    with contextlib.suppress(Unavailable):  # A node must be able to start while its peer is down.
        if code:
            same = certificates.certificate_fingerprint(own).startswith(code.fingerprint)
        else:
            same = await _fetch_authority(peer, None) == own
        if not same:
            raise Conflict(f"{directory.path} holds a node of another cluster.\nPick another data directory.")


async def _fetch_authority(peer: Address, code: JoinCode | None) -> bytes:
    """The certificate of the peer's CA, checked against `code`. Nothing is trusted, and nothing secret is sent."""
    try:
        with contextlib.closing(await tls.dial(peer, tls.client_context(None))) as link:
            authority = (await greeting.greet(link, greeting.Hello())).authority
        fingerprint = certificates.certificate_fingerprint(authority)
    except (OSError, ValueError) as error:
        raise _unreachable(error) from None
    if code and not fingerprint.startswith(code.fingerprint):
        raise Denied("the join code is for another cluster.\nRun `raftctl invite` on a manager of this one.")
    return authority


async def _enrol(
    peer: Address, authority: bytes, code: JoinCode, timeout: float, applicant: Applicant
) -> requests.Admission:
    """Enrolling can be repeated, so this waits through an election."""
    deadline = asyncio.get_running_loop().time() + timeout
    doubt: OutcomeUnknown | None = None
    while True:
        try:
            return await _ask(peer, authority, requests.Enrol(code.secret, applicant), timeout)
        except (Unavailable, OutcomeUnknown) as error:
            if isinstance(error, OutcomeUnknown):
                doubt = OutcomeUnknown(f"{error}.\nRun the same command again: it will finish this join.")
            if asyncio.get_running_loop().time() >= deadline:
                raise doubt or error from None
        await asyncio.sleep(_RETRY_PAUSE)


async def _ask(peer: Address, authority: bytes, request: requests.Enrol, timeout: float) -> requests.Admission:
    try:
        link = await tls.dial(peer, tls.client_context(authority))
        await greeting.greet(link, greeting.Hello())
    except ssl.SSLCertVerificationError as error:
        raise Denied(f"its certificate does not verify: {error.verify_message}. Check this machine's clock.") from None
    except OSError as error:
        raise _unreachable(error) from None
    with contextlib.closing(link):
        if link.peer is None or link.peer.role != nodes.MANAGER:
            raise Denied("it is not a manager")
        channel = Channel(link)
        try:
            async with running(channel.run(partial(requests.answer, requests.refuse))), asyncio.timeout(timeout):
                return await requests.ask(channel, request)
        except TimeoutError:
            raise OutcomeUnknown("it did not answer") from None


def _unreachable(error: Exception) -> Unavailable:
    if isinstance(error, ssl.SSLError | ValueError):
        cause = "what answers there is not a raftctl node"
    elif isinstance(error, ConnectionRefusedError):
        cause = "nothing listens there"
    else:
        cause = getattr(error, "strerror", None) or str(error) or "it does not answer"
    return Unavailable(f"{cause}.\nCheck the address, and that a manager is running there.")
