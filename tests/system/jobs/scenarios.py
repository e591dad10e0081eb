"""Job scenarios that the test suite runs at a small size and the soak at a large one."""

import contextlib
import hashlib
import signal
import time
from pathlib import Path

import psutil

from tests.system.harness import TIMEOUT, eventually

SCRIPT = """\
import hashlib, os, sys, time
while int(os.environ["RAFTCTL_SLOT"]) >= int(os.readlink({limit!r})):
    time.sleep(0.05)
with open("digest.txt", "w") as file:
    file.write(hashlib.sha256(sys.argv[1].encode()).hexdigest())
"""


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def die_for_good(cluster, node):
    """Its supervisors and tasks go with it, as on a machine that has lost its power."""
    node.kill()
    for process in cluster.processes.members():
        with contextlib.suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(node.data_dir):
                process.kill()


def collect_through_the_death_of_a_node(cluster, folder, count):
    """The collector is held up before the node dies, so that some results are certain to be lost with it."""
    items, out, timeout = [f"photos/café {n}.jpg" for n in range(count)], folder / "out", TIMEOUT + count / 4
    (folder / "items.txt").write_text("\r\n".join(items), encoding="utf-8-sig")
    (folder / "digest.py").write_text(SCRIPT.format(limit=str(folder / "limit")))

    def let_run(slots):
        (folder / "next").symlink_to(str(slots))
        (folder / "next").replace(folder / "limit")

    let_run(count // 4)
    cluster.form(3, "--cpu", "2", node_ttl="3s")
    doomed, survivor = cluster.leader(), cluster.followers()[0]
    options = "--name", "digests", "--each", "items.txt", "--file", "digest.py", "--output", "*.txt", "--collect", out
    options += "--lost-after", "4s"
    began = time.monotonic()

    with (
        survivor.connect() as client,
        open(folder / "stderr", "w") as stderr,
        survivor.spawn("run", *options, "--", "python3", "-S", "digest.py", "{}", cwd=folder, stderr=stderr) as run,
        contextlib.ExitStack() as cleanup,
    ):
        cleanup.callback(run.kill)

        def slots_done_there():
            return {t.slot for t in client.jobs.tasks("digests") if (t.node, t.state) == (doomed.name, "succeeded")}

        eventually((out / f"{count // 4 - 1}/digest.txt").exists, timeout)
        run.send_signal(signal.SIGSTOP)
        let_run(count // 2)
        eventually(lambda: max(slots_done_there(), default=0) >= count // 4)
        die_for_good(cluster, doomed)
        let_run(count)
        run.send_signal(signal.SIGCONT)

        assert run.wait(timeout) == 1
        assert "raftctl job rerun --missing digests" in (folder / "stderr").read_text()
        assert client.jobs.inspect("digests").completed == count
        collected = len(tree(out))
        lost_with_it = {slot for slot in slots_done_there() if not (out / f"{slot}/digest.txt").exists()}

        survivor.run("job", "rerun", "--missing", "digests")
        survivor.run("job", "fetch", "digests", out, timeout=timeout)

        rerun = {task.slot for task in client.jobs.tasks("digests") if task.iteration == 2}

    assert collected < count
    assert rerun == lost_with_it, (rerun, lost_with_it)
    assert tree(out) == {f"{n}/digest.txt": hashlib.sha256(item.encode()).hexdigest() for n, item in enumerate(items)}
    seconds = round(time.monotonic() - began)
    return {"items": count, "collected at first": collected, "slots rerun": len(rerun), "seconds": seconds}
