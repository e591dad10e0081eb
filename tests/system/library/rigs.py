"""Embedded replicas, users' programs and peers' addresses, for tests of the library."""

import contextlib
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import statemachine as sm
from statemachine.model.kv import locks
from tests.statemachine.kernel import bank
from tests.system.harness import TIMEOUT, eventually

ROOT = Path(__file__).parents[3]
SECRET = "correct-horse-battery-staple-0123456789"
LOOPBACK = "127.0.0.1:0"


def new_peers(count=3):
    """Loopback addresses that nobody else uses, the founder's first."""
    network = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
    return [f"{network}.{number}:17444" for number in range(1, count + 1)]


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def leader_of(replicas):
    return eventually(lambda: next((replica for replica in replicas if replica.is_leader), None))


def status_of(data_dir):
    """What the node there says of itself, once it answers."""
    with sm.connect(data_dir, timeout=TIMEOUT) as client:
        return client.status()


def add_user(client, role, directory):
    """The name of a new user, and the path of its credentials."""
    name = f"{role}-{secrets.token_hex(4)}"
    client.users.add(name, role=role, output=directory / f"{name}.json")
    return name, directory / f"{name}.json"


class Replicas(contextlib.ExitStack):
    """Opens replicas in this process, each in the directory of its name, and closes them in the end."""

    def __init__(self, root):
        super().__init__()
        self.root = root
        self._addresses = iter(new_peers(9))

    def bootstrap(self, name="a", app=bank.app):
        return self.enter_context(sm.Replica.bootstrap(self.root / name, app, **self._place(name)))

    def join(self, through, name, app=bank.app):
        invite = through.invite()
        joined = sm.Replica.join(self.root / name, app, peer=invite.peer, code=invite.code, **self._place(name))
        return self.enter_context(joined)

    def open(self, name="a", app=bank.app):
        return self.enter_context(sm.Replica.open(self.root / name, app))

    def three(self, app=bank.app):
        first = self.bootstrap("a", app)
        return [first, self.join(first, "b", app), self.join(first, "c", app)]

    def _place(self, name):
        return {"name": name, "listen": next(self._addresses)}


class Program(subprocess.Popen):
    """A module of `programs`, which ends with `cluster`. It is spoken to in lines."""

    def __init__(self, cluster, name, *args, **options):
        command = [sys.executable, "-u", "-m", f"tests.system.library.programs.{name}", *map(str, args)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, cwd=ROOT, env=cluster.env, text=True, bufsize=1, **pipes, **options)

    def hear(self):
        return self.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.stdin)

    def ask(self, line=""):
        self.tell(line)
        return self.hear()


def contenders(replica):
    """How many hold a lock or wait for one."""
    with replica.read() as view:
        return len(list(view.items(locks.contenders)))


def is_free(client, lock):
    with contextlib.suppress(sm.Timeout), client.lock(lock, timeout=0):
        return True
    return False
