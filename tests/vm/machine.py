"""A virtual machine with no network card, which runs shell commands that it is sent over a serial port."""

import contextlib
import json
import shlex
import socket
import subprocess
import time
from typing import NamedTuple

from tests.system.processes import eventually

TIMEOUT = 300.0
"""The deadline for anything in the guest. Emulation makes it about twenty times slower than the host."""


class Done(NamedTuple):
    code: int
    stdout: str
    stderr: str


@contextlib.contextmanager
def booted(folder):
    """Boot the image in this folder, and yield the machine. Nothing that it writes to its disk is kept."""
    ours, theirs = socket.socketpair()
    command = f"""
        qemu-system-x86_64 -accel tcg -smp 1 -m 2G -nic none -display none -nodefaults -kernel kernel -initrd initrd
        -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off'
        -drive file=disk,format=raw,if=virtio,snapshot=on -device virtio-rng-pci
        -chardev socket,id=agent,fd={theirs.fileno()} -serial file:console.log -serial chardev:agent
    """
    with ours, subprocess.Popen(shlex.split(command), cwd=folder, pass_fds=[theirs.fileno()]) as qemu:
        theirs.close()
        try:
            machine = Machine(ours)
            machine.await_boot()
            yield machine
        finally:
            qemu.kill()


class Machine:
    """The host's end of the serial port, at whose other end is `guest/agent.py`."""

    def __init__(self, link):
        link.settimeout(TIMEOUT)
        self._link, self._lines = link, link.makefile("rb")

    def await_boot(self):
        assert any(line.endswith(b"booted\n") for line in self._lines), "the virtual machine has stopped"
        self.run("systemctl is-system-running --wait")

    def attempt(self, script, *, login=None):
        """Run a shell script as root, or else in a login session of this user that ends with the script."""
        command = ["runuser", "-l", login, "-c", f"set -e; {script}"] if login else ["sh", "-ec", script]
        self._link.sendall(json.dumps(command).encode() + b"\n")
        return Done(*json.loads(self._lines.readline()))

    def run(self, script, *, login=None):
        """Run a script that must succeed, and return what it printed."""
        done = self.attempt(script, login=login)
        assert done.code == 0, f"{script}\nexited {done.code}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def until(self, condition):
        """Wait until a condition is true, and return its value. The pause leaves the guest time for its own work."""
        return eventually(lambda: condition() or time.sleep(1), TIMEOUT)

    def is_alive(self, pid):
        return self.attempt(f"test -d /proc/{pid}").code == 0

    def reboot(self):
        self.run("systemctl reboot")
        self.await_boot()
