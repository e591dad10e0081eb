"""The trial of many large files, one to a task, which the test suite runs at a small size and the soak at full size."""

import contextlib
import hashlib
import os
import random
import shutil
import threading
import time

import psutil

from tests.system.harness import TIMEOUT, eventually

MIB, FILE_SIZE, MEMORY_LIMIT_MIB = 2**20, 10**6, 200


@contextlib.contextmanager
def peak_memory(cluster):
    """Yield the highest resident size, in MiB, that the kernel has recorded for each of the cluster's processes."""
    peaks, is_done = {}, threading.Event()

    def watch():
        while not is_done.wait(0.2):
            for process in cluster.processes.members():
                with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{process.pid}/status") as status:
                    for line in (line for line in status if line.startswith("VmHWM:")):
                        peaks[process.pid] = int(line.split()[1]) // 1024

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        is_done.set()
        watcher.join()


def checksum_through_two_deaths(cluster, folder, count):
    """No task is placed until the submitter, its files and the leader are gone, so all depend on the survivors."""
    (data := folder / "data").mkdir()
    expected, chance, timeout = [], random.Random(count), TIMEOUT + count / 2
    for number in range(count):
        (data / f"{number:05}.bin").write_bytes(content := chance.randbytes(FILE_SIZE))
        expected.append(f"{hashlib.sha256(content).hexdigest()}  {number:05}.bin\n{number:05}.bin\n")
    cluster.form(3, "--cpu", "2", node_ttl="10s")
    doomed, survivors = cluster.leader(), cluster.followers()
    command = "sh", "-c", 'sha256sum "$1"; ls -A', "sh", "{}"

    with peak_memory(cluster) as peaks, survivors[0].connect() as client, survivors[1].connect() as bystander:
        for node in cluster.nodes:
            doomed.run("node", "cordon", node.name)
        with bystander.lock("bystander", ttl=5) as held:
            began = time.monotonic()
            options = "--name", "sums", "--each-file", "data/*.bin"
            with doomed.spawn("run", *options, "--", *command, cwd=folder) as submitter:
                try:
                    eventually(lambda: submitter.poll() is not None or client.jobs.list(), timeout)
                    assert submitter.poll() is None, submitter.stderr.read()
                    eventually(lambda: submitter.pid in peaks)
                finally:
                    submitter.kill()
            submitted = time.monotonic()
            doomed.kill()
            shutil.rmtree(data)
            for node in survivors:
                node.run("node", "uncordon", node.name)

            assert client.jobs.wait("sums", timeout).state == "succeeded"

            ended, tasks = time.monotonic(), sorted(client.jobs.tasks("sums"), key=lambda task: task.slot)
            assert [b"".join(client.jobs.output(task.id)).decode() for task in tasks] == expected
            assert not held.lost.is_set()

    assert max(peaks.values()) <= MEMORY_LIMIT_MIB, peaks
    assert not [work for node in survivors for work in node.data_dir.glob("tasks/*/work") if os.listdir(work)]
    return {
        "files of 1 MB": count,
        "seconds to submit": round(submitted - began),
        "seconds to run": round(ended - submitted),
        "peak MiB of the submitter": peaks[submitter.pid],
        "peak MiB of any process": max(peaks.values()),
    }
