"""`ui`: serving the dashboard on this machine."""

import asyncio
import contextlib
import html
import logging
import signal
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path

import click

import statemachine as sm
from raftctl.api import extras
from raftctl.cli.support import printing, values
from raftctl.cli.support.invocation import Command, Invocation, pass_async_cluster
from statemachine.node.endpoint import Endpoint
from statemachine.runtime.concurrency import race
from transports.address import ListenAddress, is_loopback


@click.command(cls=Command)
@click.option(
    "--listen", type=values.LISTEN_ADDRESS, default="127.0.0.1:0", help="A loopback address to bind (any free port)."
)
@click.option("--no-browser", is_flag=True, help="Only print the URL.")
@pass_async_cluster
async def ui(invocation: Invocation, cluster: sm.AsyncCluster, listen: ListenAddress, no_browser: bool) -> None:
    """Open the dashboard in a browser, with your own access, until interrupted.

    The URL that is printed logs in one browser, once.
    """
    extras.require("web", "`raftctl ui`")
    from raftctl.api.http import local

    listen = ListenAddress(listen.host or "127.0.0.1", listen.port)
    if not is_loopback(listen.host):
        raise sm.Invalid(
            "`raftctl ui` has no TLS, so it listens only on loopback.\n"
            "Forward its port with `ssh -L`, or start a manager with `--http https://HOST:PORT`."
        )
    logging.getLogger("raftctl").addHandler(logging.StreamHandler())
    endpoint, terminated = Endpoint.bind(listen, None), asyncio.Event()
    with contextlib.suppress(NotImplementedError):  # Windows has no such handlers.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)

    def announce(path: str) -> None:
        url = f"http://{endpoint.listen}{path}"
        invocation.show({"url": url}, lambda: print(url))
        sys.stdout.flush()
        if not invocation.wants_json:
            printing.say("The dashboard is at this URL, which logs in one browser. Press Ctrl-C to stop serving it.")
        if not no_browser:
            _open_browser(url, Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raftctl-ui-"))))

    with endpoint.socket, contextlib.ExitStack() as cleanup:
        await race(local.serve(cluster, endpoint.socket, announce), terminated.wait())


def _open_browser(url: str, private_folder: Path) -> None:
    """Open a file that leads to `url`. On a browser's command line, any user of this machine could read the token."""
    page = private_folder / "open.html"
    page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(url)}">', "utf-8")
    threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
