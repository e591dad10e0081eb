"""Opens a replica on the main thread, which then exits. Another thread deposits each amount that stdin gives."""

import sys
import threading

import statemachine as sm
from tests.statemachine.kernel.bank import app, deposit


def serve():
    threading.main_thread().join()
    with node:
        for line in sys.stdin:
            with node.lock("ada"):
                print(node.call(deposit, "ada", int(line)))


node = sm.Replica.bootstrap(sys.argv[1], app, listen="127.0.0.1:0")
threading.Thread(target=serve).start()
