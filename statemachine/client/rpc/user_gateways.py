"""Connecting with a credentials file, which follows the cluster through rotations of its CA.

A client learns of a rotation in one of three ways: a manager's certificate does not verify, a handshake says so, or a
gateway answers the request that every connection leaves open. It then verifies the chain of trust documents, proves its
key to get a new certificate, and rewrites the file. Connections that are open stay open. Credentials that were
given as content have no file, so each process that starts with them follows the rotation again, in memory.

Verifying needs `cryptography`, which is slow to import, so that is loaded only when there is a rotation to follow.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Sequence

from msgspec.structs import replace

from statemachine.client.rpc import admission, credentials
from statemachine.client.rpc.connection import Connection, client_hello
from statemachine.client.rpc.credentials import Credentials
from statemachine.client.rpc.tls import Gateways
from statemachine.kernel.errors import Error, Invalid, OutcomeUnknown, Unavailable
from statemachine.model.cluster.trust import Trust
from statemachine.protocol import handshake
from statemachine.protocol.requests.admission import ReadTrust
from statemachine.protocol.rpc import ask
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import off_loop
from transports import tls
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

_THROUGH_A_FILE = "Put the credentials in a file, run `raftctl ca trust` with that file, and use its new content."


class UserGateways(Gateways):
    """The managers that a credentials file lists, dialled with its certificate. Several threads may use one."""

    def __init__(self, given: credentials.Given) -> None:
        source = credentials.load(given)
        found = source.found
        try:
            addresses = [Address.parse(text) for text in found.managers]
            if not addresses or not found.authority:
                raise ValueError("it names no manager, or no CA")
            self._held = found, _context_of(found)
        except (ValueError, ssl.SSLError) as error:
            raise Invalid(f"{source.name} is damaged: {error}") from None
        super().__init__(self._dial_as_user, lambda: addresses, learn=True)
        self._path, self._name = source.path, str(source.path or source.name)
        self._saved_serial = found.trusted.serial
        """The serial number of the trust document in the file, which stays behind if the file cannot be written."""
        self._lacks_addresses = False
        """Whether the file was rewritten before any handshake had listed the cluster's current managers."""
        self._unverified: dict[Address, None] = {}
        """The addresses whose certificates have failed to verify since they were last asked about a rotation."""

    def connection(self) -> Connection:
        return Connection(self.open_link, roaming=True, alongside=self._follow_rotations, dial_leader=self.open_link_to)

    async def trust(self, fingerprint: str) -> Trust:
        """Make the file trust the document with this fingerprint, and return the document that it then holds."""
        from statemachine.client.rpc import trust_chain

        if self._path is None:
            raise Invalid(f"{self._name} cannot be rewritten.\n{_THROUGH_A_FILE}")
        address, trust = await trust_chain.vouched_for(self._addresses(), fingerprint)
        await self._renew(address, trust)
        try:
            await self._save()
        except OSError as error:
            raise Invalid(f"cannot write {self._path}: {error.strerror}") from None
        await self._report()
        return trust

    async def _dial_as_user(self, address: Address) -> Link:
        try:
            return await tls.dial(address, self._held[1], with_key=False)
        except ssl.SSLCertVerificationError:
            self._unverified[address] = None
            raise

    def _hello(self) -> handshake.Hello:
        return replace(client_hello(), trust_serial=self._saved_serial)

    async def open_link(self) -> Link:
        before = self._held
        try:
            link, welcome = await self._open_greeted()
        except (Unavailable, OSError):
            if self._held is before and not await self._follow(self._take_unverified()):
                raise
            return await super().open_link()
        suspects = self._take_unverified()
        if welcome.ca_step > before[0].trusted.client_step and before[0].trust:
            suspects = suspects or self._addresses()
        try:
            with contextlib.suppress(Unavailable):
                await self._follow(suspects)
        except BaseException:
            link.close()
            raise
        if self._held is before:
            return link
        link.close()  # Only a CA that may now be retired has vouched for this peer.
        return await super().open_link()

    def _take_unverified(self) -> list[Address]:
        taken, self._unverified = self._unverified, {}
        return list(taken.copy())

    async def _follow_rotations(self, channel: Channel) -> None:
        """Follow each rotation that the gateway announces, until the link closes."""
        backoff = Backoff(0.1, 60)
        with contextlib.suppress(Error):
            while held := self._held[0].trust:
                await ask(channel, ReadTrust(held.serial, await_step=held.client_step + 1))
                with contextlib.suppress(Unavailable):
                    if await self._follow(self._addresses()):
                        await self._report()
                if self._held[0].trust is held:
                    await asyncio.sleep(next(backoff))
                else:
                    backoff.reset()

    async def _follow(self, addresses: Sequence[Address]) -> bool:
        """Ask these peers in turn for a newer CA, and return whether this client has moved to one.

        Raises `Unavailable` if a peer offers one that cannot be verified, and none offers one that can.
        """
        if not addresses:
            return False
        from statemachine.client.rpc import trust_chain

        if await self._reload():
            return True
        held, is_stranded = self._held[0].trusted, False
        for address in addresses:
            with contextlib.suppress(Unavailable, OutcomeUnknown):
                _, documents = await trust_chain.fetch([address], held.serial)
                reached = trust_chain.follow(held, documents)
                if trust_chain.is_out_of_reach(reached, documents):
                    is_stranded = True
                elif reached.client_step > held.client_step:
                    await self._renew(address, reached)
                    with contextlib.suppress(OSError):  # The cluster goes on listing a file that is read-only.
                        await self._save()
                    if self._path is None:
                        self._warn_of_old_content()
                    return True
        if is_stranded:
            how = ", with the same --credentials" if self._path else f".\n{_THROUGH_A_FILE}"
            raise Unavailable(trust_chain.advice(self._name) + how)
        return False

    def _warn_of_old_content(self) -> None:
        from statemachine.runtime.logs import logger

        logger.warning(
            "the cluster's CA was rotated, and these credentials could follow it only in memory. {}",
            _THROUGH_A_FILE,
            credentials=self._name,
        )

    async def _reload(self) -> bool:
        """Use a later document if another process has put one in the file, and return whether there was one."""
        with contextlib.suppress(Invalid, ValueError, ssl.SSLError):
            found = await off_loop(credentials.read, self._path) if self._path and self._path.is_file() else None
            if found and found.key == self._held[0].key and found.trusted.serial > self._held[0].trusted.serial:
                self._held, self._saved_serial = (found, _context_of(found)), found.trusted.serial
                return True
        return False

    async def _renew(self, manager: Address, trust: Trust) -> None:
        """Get a certificate from the CA of a verified document, and use both for new links."""
        old = self._held[0]
        certificate = (await admission.recertify_user(manager, trust, old.user, old.key.encode())).decode()
        new = replace(old, authority=trust.client_authorities, certificate=certificate, trust=trust)
        self._held = new, _context_of(new)

    async def _save(self) -> None:
        if self._path is None:
            return
        held = replace(self._held[0], managers=[str(address) for address in self._learnt])
        await off_loop(credentials.update, self._path, held)
        self._saved_serial, self._lacks_addresses = held.trusted.serial, not held.managers

    async def _open_greeted(self) -> tuple[Link, handshake.Welcome]:
        link, welcome = await super()._open_greeted()
        if self._lacks_addresses:
            try:
                with contextlib.suppress(OSError):
                    await self._save()
            except BaseException:
                link.close()
                raise
        return link, welcome

    async def _report(self) -> None:
        """Tell the cluster which document the file holds. Every handshake does, so a failure here loses nothing."""
        with contextlib.suppress(Error, OSError):
            (await super().open_link()).close()


def _context_of(held: Credentials) -> ssl.SSLContext:
    return tls.client_context(held.authority.encode(), (held.certificate.encode(), held.key.encode()))
