"""A command whose input and output are a terminal."""

import contextlib
import os
import re
import select
import signal
import termios

from tests.system.harness import TIMEOUT


class Terminal:
    def __init__(self, node, *args, columns=80, **variables):
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (24, columns))
        env = {name: value for name, value in node.env.items() if name not in ("COLUMNS", "NO_COLOR")}
        env |= {"TERM": "xterm", **variables}
        self._process = node.spawn(*args, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self.raw = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        os.close(self._ours)

    def type(self, keys):
        os.write(self._ours, keys)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._ours, (rows, columns))
        self.signal(signal.SIGWINCH)

    def signal(self, number):
        self._process.send_signal(number)

    def wait(self):
        return self._process.wait(TIMEOUT)

    def read(self, until=None):
        """All that it has shown, without colours, once those words are there or the command has ended."""
        with contextlib.suppress(OSError):
            while not (until and until.encode() in self.raw) and select.select([self._ours], [], [], TIMEOUT)[0]:
                self.raw += os.read(self._ours, 65536)
        return re.sub(r"\x1b\[[\d;]*m|\r(?=\n)", "", self.raw.decode())


def shown(node, *args, **details):
    with Terminal(node, *args, **details) as terminal:
        return terminal.read()
