"""Managers that serve etcd's API, and the client programs that a test runs beside them."""

import os
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.system.harness import TIMEOUT, eventually
from tests.system.processes import Family

_LOG_LINES = 40


def loopback_network():
    """The first three parts of addresses that no other test uses, so that nobody takes a killed server's port."""
    return f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"


@dataclass(frozen=True)
class User:
    """`folder` holds `ca.crt`, `user.crt` and `user.key`."""

    name: str
    password: str
    folder: Path


class Managers:
    """Three managers with `--etcd`. `prefix` goes before each of their commands."""

    def __init__(self, cluster, scheme="http", prefix=()):
        self.cluster = cluster
        network = loopback_network()
        for number in (1, 2, 3):
            address = f"{network}.{number}:0"
            cluster.add("--etcd", f"{scheme}://{address}", listen=address, prefix=prefix)
        self.urls = [node.etcd_url for node in cluster.nodes]

    def add_user(self, name, role):
        leader, folder = self.cluster.leader(), self.cluster.root / f"pem-of-{name}"
        leader.run("user", "add", name, "--role", role, "--pem", folder)
        return User(name, leader.json("user", "token", name)["token"], folder)

    def leader_url(self):
        return self.urls[self.cluster.nodes.index(self.cluster.leader())]

    def leader_kills(self):
        """Make each manager the leader in turn, and kill it. So a client loses its connection, whichever it chose.

        Yields the number of the round as soon as the leader is dead. It is started again before the next round.
        """
        for number, node in enumerate(self.cluster.nodes):
            with node.connect() as client:
                client.transfer_leadership(node.name)
            assert self.cluster.leader() is node
            node.kill()
            yield number
            self.cluster.start(node)


class Programs:
    """Runs programs in `home`, without the settings and proxies of whoever runs the test.

    `prefix` goes before each command. Closing this kills every process that it started, and prints their logs.
    """

    def __init__(self, home, prefix=()):
        self.home, self.prefix = Path(home), tuple(prefix)
        self.home.mkdir(exist_ok=True)
        self._environment = {"HOME": str(self.home), "PATH": os.environ["PATH"]}
        self._family, self._started = Family(self.home), []

    def run(self, *command, code=0, input=""):
        """Run a command to its end, and require that exit code. None allows any."""
        done = subprocess.run(**self._launch(command), input=input, capture_output=True, text=True, timeout=TIMEOUT)
        assert code in (None, done.returncode), f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def start(self, name, *command):
        self._started.append(Program(self.home / f"{name}-{len(self._started)}", self._launch(command)))
        return self._started[-1]

    def kill(self):
        self._family.end()

    def close(self):
        self.kill()
        for program in self._started:
            program.process.wait()
            for path in (program.stdout, program.stderr):
                print(f"--- {path}", *path.read_text().splitlines()[-_LOG_LINES:], sep="\n")

    def _launch(self, command):
        return {"args": [str(word) for word in (*self.prefix, *command)], "env": self._environment, "cwd": self.home}


class Program:
    """A process in the background, whose output goes to files."""

    def __init__(self, path, launch):
        self.stdout, self.stderr = path.with_suffix(".out"), path.with_suffix(".err")
        with self.stdout.open("w") as stdout, self.stderr.open("w") as stderr:
            self.process = subprocess.Popen(**launch, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)

    @property
    def is_running(self):
        return self.process.poll() is None

    def lines(self):
        """The complete lines that it has printed."""
        return self.stdout.read_text().split("\n")[:-1]

    def await_lines(self, count=1):
        self.until(lambda: len(self.lines()) >= count)
        return self.lines()

    def until(self, condition, timeout=TIMEOUT):
        """The first true value of `condition()`. Fails at once if the program exits."""

        def check():
            assert self.is_running, f"{self.process.args} exited {self.process.returncode}"
            return condition()

        return eventually(check, timeout)
