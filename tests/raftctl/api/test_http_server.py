import asyncio
import socket
from http import HTTPStatus

from raftctl.api import http_server


def test_visitors_that_arrive_while_a_page_is_being_made_share_it():
    making = most = 0

    async def slow_page():
        nonlocal making, most
        most = max(most, making := making + 1)
        await asyncio.sleep(0.1)
        making -= 1
        return http_server.Page(HTTPStatus.OK, "text/plain", b"made")

    async def visit(address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET /health HTTP/1.0\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return answer

    async def crowd():
        pages, loop = {"/health": slow_page}, asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener, http_server.serving(listener, pages, loop):
            return await asyncio.gather(*(visit(listener.getsockname()) for _ in range(8)))

    assert all(answer.endswith(b"made") for answer in asyncio.run(crowd()))
    assert most == 1
