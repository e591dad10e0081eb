"""Each function is a host program for the library, given a node's data directory and a name of its own."""

import logging
import os
import signal
import sys
import threading


def handlers():
    return [signal.getsignal(number) for number in signal.valid_signals()], list(logging.root.handlers)


def resources():
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def leaves_no_trace(data_dir, name):
    before = handlers(), resources()
    import statemachine as sm

    assert (handlers(), resources()) == before, "on import"
    for opener in (lambda: sm.connect(data_dir), lambda: sm.Replica.bootstrap(name, listen="127.0.0.1:0")):
        with opener() as client, client.lock(name, ttl=2) as held, client.elect(f"{name}/elected", lambda: None):
            client.kv.put(name, "1")
            client.kv.mirror(name)
            next(client.kv.watch(name))
            assert not held.lost.wait(0.55)  # Long enough for a renewal.
        assert (handlers(), resources()) == before, (before[1], resources(), threading.enumerate())


def forks(data_dir, name):
    import statemachine as sm
    from tests.system.processes import eventually

    with sm.connect(data_dir) as client:
        mirror = client.kv.mirror(name)
        with client.lock(name) as held:
            if os.fork() == 0:
                client.kv.put(name, "from the child")
                print(eventually(lambda: mirror.get(name)).decode())
                sys.exit()  # Through both blocks.
            assert os.wait()[1] == 0
            client.kv.put(name, "from the parent", if_held=held)
        eventually(lambda: mirror.get(name) == b"from the parent")
        print(mirror[name].decode())


def forks_in_an_outage(data_dir, name):
    import statemachine as sm
    from tests.system.processes import eventually

    with sm.connect(data_dir) as client:
        mirror = client.kv.mirror(name)
        mirror._caller.timeout = 0.5  # For the child's wait. The first load may take longer.
        input("loaded\n")
        if os.fork() == 0:
            print(before := mirror[name].decode())
            eventually(lambda: mirror[name].decode() != before)
            print(mirror[name].decode())
        else:
            os.wait()


def forks_a_replica(data_dir, listen):
    import statemachine as sm

    with sm.Replica.bootstrap(f"{data_dir}/a", listen=listen) as node:
        if os.fork() == 0:
            node.kv.put("rate", f"the child holds it: {node.is_holder}")
            sys.exit()
        os.wait()
        print(node.kv.get("rate").value.decode())
        reading, writing = os.pipe()
        if os.fork() == 0:
            os.close(writing)
            os._exit(len(os.read(reading, 1)))  # When the parent has gone.
    with sm.Replica.bootstrap(f"{data_dir}/b", listen=listen):
        print("the port is free")


def is_interrupted(data_dir, name):
    import statemachine as sm

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with sm.connect(data_dir) as client:
        try:
            with client.lock(name, ttl=300):
                input("holding\n")
        except KeyboardInterrupt:
            input("interrupted\n")


globals()[sys.argv[1]](*sys.argv[2:])
