"""The command of `raftctl lock` gets each signal once, and starts as it would under `flock`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.system.harness import TIMEOUT

SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")]

# It prints each signal that it gets. SIGPROF is the test's marker, and SIGPWR ends it.
REPORTER = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGPWR:
    print(int(number), flush=True)
raise SystemExit(7)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to raftctl", "to its group"])
def test_the_command_gets_each_signal_once(node, key, send):
    holder = node.spawn("lock", key, "--", sys.executable, "-c", REPORTER, start_new_session=True)
    try:
        assert holder.stdout.readline() == "ready\n"
        for number in SIGNALS:
            send(holder.pid, number)
            assert holder.stdout.readline() == f"{number:d}\n"
            holder.send_signal(signal.SIGPROF)  # A second copy would be passed on before this.
            assert holder.stdout.readline() == f"{signal.SIGPROF:d}\n"
        holder.send_signal(signal.SIGPWR)

        assert holder.communicate(timeout=TIMEOUT) == ("", "")
        assert holder.returncode == 7
    finally:
        holder.kill()


def test_a_search_for_raftctl_by_name_does_not_find_the_guard(node, key):
    """If `pkill -f raftctl` signalled the guard too, the signal would look like one that was sent to the group."""
    with node.spawn("lock", key, "--", "sh", "-c", "echo ready; cat", stdin=subprocess.PIPE) as holder:
        holder.stdout.readline()
        [guard] = psutil.Process(holder.pid).children()

        assert (guard.name(), "".join(guard.cmdline())) == ("lock-guard", "lock-guard")


def test_the_command_starts_as_it_would_under_flock(node, key, tmp_path):
    script = tmp_path / "without-a-first-line"
    script.write_text(
        "grep -E '^Sig(Ign|Blk)' /proc/self/status; env | grep -v '^RAFTCTL_FENCE=\\|^_=' | sort; umask; ulimit -n\n"
        "echo inherited >&7; ls /proc/self/fd | grep -vx '[34]'; kill -USR1 $$\n"
    )
    script.chmod(0o755)
    env = {name: value for name, value in node.env.items() if name in ("PATH", "PYTHONPATH") or name not in os.environ}

    def run(*wrapper):
        shell = ["sh", "-c", "trap '' HUP QUIT; exec \"$@\" 7>&1", "sh", *wrapper, script]
        done = subprocess.run(shell, env=env, capture_output=True, text=True, timeout=TIMEOUT)
        return done.returncode, done.stdout, done.stderr

    assert run(*node.command("lock", key, "--")) == run("flock", tmp_path / "lock")
