"""A WSGI service that counts under a lock, with one client that is made at import."""

import os
import time

import statemachine as sm

cluster, key = sm.connect(), os.environ["KEY"]
cluster.kv.get(key)


def application(_environ, start_response):
    with cluster.lock(key):
        count = int(cluster.kv.get(key).value) + 1
        time.sleep(0.01)  # Other greenlets of this worker ask for the lock meanwhile.
        cluster.kv.put(key, str(count))
    start_response("200 OK", [])
    return [b"%d" % count]
