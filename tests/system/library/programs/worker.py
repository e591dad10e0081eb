"""One worker of a service: opens the replica as its siblings do, and runs each request that stdin gives."""

import sys

import statemachine as sm
from tests.statemachine.kernel.bank import accounts, app, deposit

data_dir, listen = sys.argv[1:]
with sm.Replica.bootstrap(data_dir, app, listen=listen, name="a") as node:
    changes = node.watch(accounts, after_revision=0)
    requests = {
        "holds": lambda: node.is_holder,
        "name": lambda: node.name,
        "deposit": lambda: node.call(deposit, "ada"),
        "watch": lambda: next(changes).record.balance,
        "read": lambda: node.read().__enter__(),
        "lock": lambda: lock.acquire() and "locked",
    }
    lock = node.lock("it", ttl=2)
    print("open")
    for line in sys.stdin:
        try:
            print(requests[line.strip()]())
        except sm.Error as error:
            print(error.code)
