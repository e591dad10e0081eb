"""`lock`: run a command while holding a lock."""

import asyncio
import contextlib
import signal
import sys

import click

import statemachine as sm
from raftctl.cli.support import printing, usage, values
from raftctl.cli.support.invocation import Command, Invocation
from raftctl.runner.linux.locked_command import FORWARDED, LockedCommand, original_environment
from statemachine.client.api.sessions import MARGIN
from statemachine.runtime.concurrency import race, running

OWN_FAILURE = 125
_SILENT_WAIT = 1.0
_LEAVE_THE_QUEUE = signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
"""The signals, besides SIGINT, that end the wait for the lock."""


class _LockCommand(Command):
    """A command whose usage errors exit with 125, since any other code could be mistaken for the child's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            usage.report(error)
            ctx.exit(OWN_FAILURE)


@click.command(cls=_LockCommand)
@click.argument("name")
@click.option("--ttl", type=values.DURATION, default="10s", help="How long the lock lasts if this process dies (10s).")
@click.option("--timeout", type=values.DURATION, help="How long to wait for the lock (for ever). 0 tries once.")
@click.argument("command", nargs=-1, required=True)
def lock(invocation: Invocation, name: str, ttl: float, timeout: float | None, command: tuple[str, ...]) -> int:
    """Run COMMAND under the lock NAME, with its fencing token in RAFTCTL_FENCE.

    If the lock is lost, COMMAND is stopped. Exits with COMMAND's code, or with 125 for a failure of its own.

    \b
    raftctl lock migrations -- ./migrate --all
    """

    async def hold_and_run() -> int:
        task = asyncio.current_task()
        assert task is not None
        for number in _LEAVE_THE_QUEUE:
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with invocation.connect_async() as cluster, contextlib.AsyncExitStack() as stack:
            async with running(_explain_wait(cluster, name)):
                held = await stack.enter_async_context(cluster.lock(name, ttl=ttl, timeout=timeout))
            return await _run(command, held, grace=ttl * MARGIN / 2)

    try:
        return asyncio.run(hold_and_run())
    except sm.Error as error:
        printing.error(str(error), error.code)
    except asyncio.CancelledError:
        printing.error("told to stop before the lock was free", "interrupted")
    return OWN_FAILURE


async def _explain_wait(cluster: sm.AsyncCluster, name: str) -> None:
    """Say that the lock is being waited for, but only on a terminal, because cron mails any output."""
    if not sys.stderr.isatty():
        return
    await asyncio.sleep(_SILENT_WAIT)
    holds = []
    with contextlib.suppress(sm.Error):
        holds = [check.detail for check in (await cluster.status()).checks if check.name == "hold"]
    printing.say(f"Waiting for the lock {name!r}." + "".join(f" After a restore or recovery, {it}." for it in holds))


async def _run(command: tuple[str, ...], held: sm.AsyncHeld, grace: float) -> int:
    """Run the command until it exits or the lock is lost, forwarding signals to it, and return the exit code."""
    try:
        child = LockedCommand(command, original_environment() | {"RAFTCTL_FENCE": str(held.token)})
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        printing.error(f"cannot run {command[0]}: {'command not found' if missing else error.strerror}", "cannot_run")
        return 127 if missing else 126
    for number in FORWARDED:
        asyncio.get_running_loop().add_signal_handler(number, child.forward, number)

    async def await_loss() -> int:
        await held.lost.wait()
        return OWN_FAILURE

    try:
        return await race(child.wait(), await_loss())
    finally:
        await child.end(grace)
