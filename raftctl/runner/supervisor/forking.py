"""The spawner: it forks a supervisor for each request, until the daemon has gone."""

import contextlib
import gc
import os
import signal
import socket

from raftctl.runner.supervisor import protocol
from raftctl.runner.supervisor.main import Supervisor


def serve(descriptor: int) -> None:
    daemon = socket.socket(fileno=descriptor)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:  # As by `nohup`, or a shell's `&`. Tasks would inherit that.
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
