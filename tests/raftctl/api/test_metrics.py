import asyncio
import socket

from raftctl.api import metrics


def test_visitors_that_arrive_while_a_page_is_being_made_share_it():
    making = most = 0

    async def slow_page():
        nonlocal making, most
        most = max(most, making := making + 1)
        await asyncio.sleep(0.1)
        making -= 1
        return ["made"]

    async def visit(address):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"GET /health HTTP/1.0\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return answer

    async def crowd():
        with socket.create_server(("127.0.0.1", 0)) as listener, metrics.serving_pages(listener, slow_page, slow_page):
            return await asyncio.gather(*(visit(listener.getsockname()) for _ in range(8)))

    assert all(b'["made"]' in answer for answer in asyncio.run(crowd()))
    assert most == 1
