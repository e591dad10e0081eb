"""Ends in various ways without releasing what it holds. The TTLs are far longer than any test waits."""

import asyncio
import atexit
import os
import sys
import threading
import time

scenario, directory, key = sys.argv[1:]
kept, TTL = [], 300
atexit.register(lambda: last_handler())  # It is registered before the import, so it runs after any of the library's.

import statemachine as sm  # noqa: E402

cluster = sm.connect(directory)


def last_handler():
    if scenario == "exit_handler":
        cluster.kv.put(f"{key}/late", "yes", if_held=kept[0])
        cluster.lock(f"{key}/another", ttl=TTL).acquire()


def enter(manager):
    kept.append(manager)
    return manager.__enter__()


def everything():
    enter(cluster.lock(key, ttl=TTL))
    cluster.kv.put(f"{key}/tied", "", session=enter(cluster.session(ttl=TTL)))
    cluster.queue(key).put("item")
    enter(cluster.queue(key, ttl=TTL).take())
    next(enter(cluster.kv.watch(key)))
    kept.append(cluster.kv.mirror(key))
    elected = threading.Event()

    def hook(held):
        elected.set()
        yield
        cluster.kv.put(f"{key}/late", "yes")

    enter(cluster.elect(f"{key}/election", hook, ttl=TTL))
    elected.wait()


def exit_handler():
    kept.append(cluster.lock(key, ttl=TTL).acquire())


def finalizer():
    class Holder:
        def __init__(self):
            self.cluster, self.lock = cluster, cluster.lock(key, ttl=TTL)
            self.lock.acquire()

        def __del__(self, write=os.write, error=sm.Error):
            self.lock.release()
            try:
                self.cluster.kv.get("key")
            except error as refusal:
                write(1, refusal.code.encode())
            self.cluster.close()

    kept.append(Holder())


def late_thread():
    held = cluster.lock(key, ttl=TTL).acquire()

    def work():
        threading.main_thread().join()
        cluster.kv.put(f"{key}/late", "yes", if_held=held)

    threading.Thread(target=work).start()


def daemon_threads():
    holding = threading.Event()

    def hold():
        with cluster.lock(key, ttl=TTL) as held:
            while True:
                cluster.kv.put(f"{key}/busy", "", if_held=held)
                holding.set()

    for _ in range(2):
        threading.Thread(target=hold, daemon=True).start()
    holding.wait()


def stuck_hook():
    elected = threading.Event()
    enter(cluster.elect(key, lambda: (elected.set(), time.sleep(TTL)), ttl=TTL))
    elected.wait()


def open_loop():
    kept.append(loop := asyncio.new_event_loop())
    kept.append(lock := sm.connect_async(directory).lock(key, ttl=TTL))
    loop.run_until_complete(lock.acquire())


def forks():
    held = enter(cluster.lock(key, ttl=TTL))
    if (child := os.fork()) == 0:
        enter(cluster.lock(f"{key}/child", ttl=TTL))
        sys.exit()
    os.waitpid(child, 0)
    assert [lock.name for lock in cluster.locks.list(key)] == [key]
    cluster.kv.put(f"{key}/late", "yes", if_held=held)


def replica():
    node = sm.Replica.bootstrap(directory, listen="127.0.0.1:0")
    enter(node.lock(key, ttl=TTL))
    enter(node.read())
    enter(cluster.lock(f"{key}/client", ttl=TTL))
    node.kv.put(key, "kept")


globals()[scenario]()
