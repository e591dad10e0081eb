"""Forwards a TCP port, as a tunnel or a container's published port would: HOST PORT TO_HOST TO_PORT."""

import asyncio
import contextlib
import sys


async def pass_on(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def forward(host, port, to_host, to_port):
    async def attend(near_reader, near_writer):
        with contextlib.suppress(OSError), contextlib.closing(near_writer):
            far_reader, far_writer = await asyncio.open_connection(to_host, int(to_port))
            await asyncio.gather(pass_on(near_reader, far_writer), pass_on(far_reader, near_writer))

    server = await asyncio.start_server(attend, host, int(port))
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(forward(*sys.argv[1:]))
