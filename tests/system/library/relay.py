"""A relay between two peers that ends TLS on both sides, and so sees all that they say."""

import contextlib

from statemachine.runtime.concurrency import race, running
from transports import certificates, listening, tls
from transports.address import Address, ListenAddress


@contextlib.asynccontextmanager
async def relaying(listen, target):
    """Yields the frames that have crossed it, either way, uncompressed."""
    authority, key, seen = certificates.Authority.create("relay"), certificates.new_key(), []
    certificate = authority.issue(certificates.public_key(key), "relay", "stranger", ["localhost"])

    async def pass_on(source, sink):
        while True:
            seen.append(frame := await source.receive())
            sink.send(frame)

    async def attend(near):
        with contextlib.suppress(OSError):
            far = await tls.dial(Address.parse(target), tls.client_context(None))
            with contextlib.closing(far):
                await race(pass_on(near, far), pass_on(far, near))

    with listening.bind(ListenAddress.parse(listen)) as listener:
        async with running(tls.serve(listener, tls.server_context(authority.certificate, (certificate, key)), attend)):
            yield seen
