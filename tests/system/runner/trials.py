"""A job under daemons that keep dying."""

import random
import subprocess
import time

from tests.system.harness import TIMEOUT, eventually
from tests.system.runner.helpers import submit

_FRUITLESS_KILLS = 5


def random_kills(cluster, slots, seed):
    """Each second, one of three managers and a runner is killed, even while it starts, and is started again.

    On a machine so busy that a daemon takes seconds to start, that would leave none to work. So after a run of kills
    with no progress, the next waits for some.
    """
    nodes = [*cluster.form(3, "--cpu", "4", node_ttl="2m").nodes, cluster.add_runner("--cpu", "4")]
    (runs := cluster.root / "runs").touch()
    with nodes[0].connect() as client:
        name = submit(client.jobs, f'echo "$RAFTCTL_SLOT" >> {runs}; sleep 0.2', completions=slots)
    chance, began, daemons = random.Random(seed), time.monotonic(), {}
    killed_at, progress = began, []

    def count_runs():
        return len(runs.read_text().split())

    while (count := count_runs()) < slots:
        if progress[-_FRUITLESS_KILLS:] == [count] * _FRUITLESS_KILLS:
            eventually(lambda: count_runs() > progress[-1])
        time.sleep(max(0, killed_at + 1 - time.monotonic()))  # The pace of the faults, and not a wait for anything.
        killed_at, victim = time.monotonic(), chance.choice(nodes)
        if daemon := daemons.get(victim):
            assert daemon.poll() is None, f"{victim} stopped by itself, with seed {seed}"
            daemon.kill()
            daemon.wait()
        else:
            victim.kill()
        daemons[victim] = victim.spawn("start", "--foreground", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        progress.append(count)

    eventually(nodes[0].status)
    with nodes[0].connect(timeout=TIMEOUT) as client:
        job, tasks = client.jobs.wait(name, TIMEOUT), client.jobs.tasks(name)
    assert sorted(map(int, runs.read_text().split())) == list(range(slots)), f"seed {seed}"
    assert (job.state, job.completed, len(tasks)) == ("succeeded", slots, slots), f"seed {seed}"
    return {"slots": slots, "kills": len(progress), "seconds": round(time.monotonic() - began)}
