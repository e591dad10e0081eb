"""Uses the library in a process that gevent has patched, before or after the import. Prints `done` if all went well."""

import os
import sys

from gevent import monkey

when, scenario, *arguments = sys.argv[1:]
if when == "after":
    import statemachine  # noqa: F401
monkey.patch_all()

import threading  # noqa: E402
import time  # noqa: E402

import gevent  # noqa: E402

import statemachine as sm  # noqa: E402


def together(*functions):
    return [each.value for each in gevent.joinall([gevent.spawn(f) for f in functions], raise_error=True)]


def clients(credentials, key):
    first, second = sm.connect(credentials=credentials), sm.connect(credentials=credentials)
    first.kv.put(key, "0")
    mirror = second.kv.mirror(key)

    def increment(client):
        with client.lock(key):  # A waiter that blocked the whole process would keep the holder from releasing.
            client.kv.put(key, str(int(client.kv.get(key).value) + 1))

    def watch():
        with first.kv.watch(key) as changes:
            return next(change for change in changes if change.value == b"10")

    together(watch, *[lambda client=client: increment(client) for client in [first, second] * 5])
    while mirror[key] != b"10":
        time.sleep(0.01)

    with first.lock(key):
        with gevent.Timeout(0.1, False), second.lock(key):
            raise AssertionError("two holders")
        assert not first.locks.inspect(key).waiters

    elected, seen, main = threading.Event(), [], threading.get_native_id()

    def hook(held):
        second.kv.put(key, "elected")
        seen.append(threading.get_native_id())
        elected.set()
        held.lost.wait()
        seen.append("lost")

    with first.elect(key, hook):
        elected.wait()
    assert seen == [main, "lost"]

    if (child := os.fork()) == 0:
        first.kv.put(key, "child")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert first.kv.get(key).value == b"child"
    first.close()
    second.lock(key, ttl=300).acquire()  # The exit releases it.


def renews(credentials, key):
    with sm.connect(credentials=credentials) as client, client.lock(key, ttl=2) as held:
        monkey.get_original("time", "sleep")(2.5)  # No greenlet runs meanwhile.
        assert not held.lost.is_set()


def leaks_nothing(credentials, key):
    def use():
        with sm.connect(credentials=credentials) as client, client.lock(key):
            pass

    def count():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    use()
    before = count()
    for _ in range(20):
        use()
    assert all(now < then + 10 for now, then in zip(count(), before, strict=True))


def replicas(root):
    app, led = sm.App("green"), threading.Event()

    @app.while_leader
    def lead(leader):
        led.set()
        leader.lost.wait()

    with sm.Replica.bootstrap(f"{root}/a", app, listen="127.0.0.1:0", name="a") as first:
        led.wait()
        invite = first.invite()
        options = {"peer": invite.peer, "code": invite.code, "listen": "127.0.0.1:0", "name": "b"}
        with sm.Replica.join(f"{root}/b", app, **options) as second:
            together(*[lambda each=each: each.kv.increment("count") for each in [first, second] * 50])
            with second.read():
                assert second.kv.get("count").value == b"100"


globals()[scenario](*arguments)
print("done")
