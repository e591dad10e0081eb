"""Holds a semaphore, a shared lock and a queue's item, and waits at a barrier, until it is killed."""

import sys

import statemachine as sm

TTL = 2

if __name__ == "__main__":
    with (
        sm.connect(sys.argv[1]) as cluster,
        cluster.semaphore("semaphore", 1, ttl=TTL),
        cluster.lock("shared", shared=True, ttl=TTL),
        cluster.queue("queue", ttl=TTL).take() as item,
    ):
        print(item.value.decode())
        cluster.barrier("barrier", 3, ttl=TTL).wait()
