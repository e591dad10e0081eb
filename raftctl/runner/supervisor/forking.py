"""The fork server: a small process that forks a supervisor for each of the daemon's requests, until the daemon exits.

A request is one packet with the path of a task's directory and two descriptors: the directory's lock, already held, and
its socket, already listening. So from before the fork until the supervisor exits, whoever finds the lock held can
connect.

This module's path, the function `serve` and the format of a request must not change. After `pip install --upgrade`, a
daemon of an earlier release that is still running starts the fork server by this name.
"""

import contextlib
import gc
import os
import signal
import socket

from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.main import Supervisor


def serve(descriptor: int) -> None:
    """Fork a supervisor for each request on the socket with this descriptor, until the daemon closes it."""
    daemon = socket.socket(fileno=descriptor)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:  # Tasks must not inherit what `nohup` or `&` ignores.
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()  # A collection would make each supervisor copy the pages that it shares with this process.
    while True:
        directory, descriptors, _, _ = socket.recv_fds(daemon, 2**13, 2)
        if not directory:
            return
        for passed in descriptors:
            os.set_inheritable(passed, False)
        with contextlib.suppress(OSError):  # If the fork fails, the daemon finds the task unclaimed.
            if os.fork() == 0:
                daemon.close()
                _supervise(directory, descriptors[1])
        for passed in descriptors:
            os.close(passed)


def _supervise(directory: bytes, listener: int) -> None:
    """Run a supervisor in the forked child, and exit. An error is left in the task's `crash` file for the daemon."""
    try:
        os.setsid()
        os.chdir(directory)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The daemon's stderr may be a pipe that someone waits on.
        Supervisor(socket.socket(fileno=listener)).run()
    except Exception as error:
        with contextlib.suppress(OSError), open(protocol.CRASH, "w") as file:
            file.write(str(error))
    finally:
        os._exit(0)
