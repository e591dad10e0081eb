"""The longest wait of a put while a pipeline of 1,000 jobs, in stages of 64, is applied, fails and is run again."""

import multiprocessing
import time

import statemachine as sm
from tests.benchmarks.table import Figure, at_most
from tests.system.harness import Cluster
from tests.system.test_large_pipeline import use_large_pipeline


def measure(run):
    processes = multiprocessing.get_context("spawn")
    longest = processes.Value("d")
    with Cluster(run.root) as cluster:
        first, second, _ = cluster.form(3).nodes
        writer = processes.Process(target=_keep_putting, args=(second.data_dir, longest))
        writer.start()
        try:
            with first.connect() as client:
                next(client.kv.watch("bystander"))
                longest.value, began = 0, time.perf_counter()
                for step in use_large_pipeline(client):
                    yield Figure(f"s for {step}", [time.perf_counter() - began])
                    yield Figure("ms for the slowest put meanwhile", [longest.value * 1000], goal=at_most(200))
                    longest.value, began = 0, time.perf_counter()
        finally:
            writer.kill()
            writer.join()


def _keep_putting(data_dir, longest):
    with sm.connect(data_dir) as client:
        client.kv.put("connected", b"")
        while True:
            began = time.perf_counter()
            client.kv.put("bystander", b"")
            longest.value = max(longest.value, time.perf_counter() - began)
            time.sleep(0.01)
