"""A program with an embedded replica. For each number that it reads, it leaves only that many descriptors free."""

import contextlib
import os
import resource
import sys

import statemachine as sm

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
with sm.Replica.bootstrap(sys.argv[1], listen="127.0.0.1:0"):
    print("open")
    held = []
    for line in sys.stdin:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(min(int(line), len(held))):
            os.close(held.pop())
        print("done")
