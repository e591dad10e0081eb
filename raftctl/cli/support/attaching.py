"""Connects this process's streams, terminal and signals to a command that runs in a task."""

import asyncio
import concurrent.futures
import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import statemachine as sm
from statemachine.runtime.concurrency import race

T = TypeVar("T")

_CHUNK = 2**18
_FORWARDED = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"


def terminal_size() -> tuple[int, int]:
    """Return the rows and columns of the terminal on stdout, or the usual size if there is none."""
    columns, rows = os.get_terminal_size(1) if os.isatty(1) else (80, 24)
    return rows, columns


async def attach(process: sm.AsyncExec, *, has_terminal: bool) -> int:
    """Copy input and output until the command has ended, and return its exit code."""
    with _raw_input() if has_terminal and os.isatty(0) else contextlib.nullcontext():
        return await race(_copy_output(process), _copy_input(process), _forward_signals(process))


async def _copy_output(process: sm.AsyncExec) -> int:
    async for stream, data in process.output():
        await _in_thread(partial(_write, 1 if stream == "stdout" else 2, data))
    return await process.wait()


async def _copy_input(process: sm.AsyncExec) -> int:
    while (data := await _in_thread(_read)) and await process.write(data):
        pass
    await process.close_stdin()
    return await asyncio.Future[int]()


async def _forward_signals(process: sm.AsyncExec) -> int:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    numbers = [getattr(signal, name) for name in (*_FORWARDED, "SIGWINCH")]
    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`.
            loop.add_signal_handler(number, received.put_nowait, number)
    try:
        await process.resize(*terminal_size())  # The size may have changed while the command was starting.
        while True:
            number = await received.get()
            await (process.resize(*terminal_size()) if number == signal.SIGWINCH else process.send_signal(number))
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)


@contextlib.contextmanager
def _raw_input() -> Iterator[None]:
    """Pass every key on, even Ctrl-C, so that the command's own terminal interprets it."""
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSADRAIN, before)


def _read() -> bytes:
    try:
        select.select([0], [], [])
        return os.read(0, _CHUNK)
    except OSError:
        return b""


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [descriptor], [])  # Another program may have made the descriptor non-blocking.
        with contextlib.suppress(BlockingIOError):
            rest = rest[os.write(descriptor, rest) :]


async def _in_thread(blocking: Callable[[], T]) -> T:
    """Run a call that may block for ever, on a thread that does not keep this process from exiting."""
    future = concurrent.futures.Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(blocking())
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
