"""Python runs this at start when its folder is on PYTHONPATH. It gives a real daemon one thing to go wrong."""

import datetime
import os
import pkgutil
import signal
import types

if seconds := os.environ.get("TEST_CLOCK_AHEAD"):
    # OpenSSL's clock can't be shifted from here. So the issuer's is put ahead, which leaves every other one behind.
    from statemachine.node import certificates as node_certificates
    from transports import certificates

    def _now(zone):
        return datetime.datetime.now(zone) + datetime.timedelta(seconds=float(seconds))

    _shifted = types.SimpleNamespace(UTC=datetime.UTC, datetime=types.SimpleNamespace(now=_now))
    certificates.datetime = node_certificates.datetime = _shifted

if place := os.environ.get("TEST_KILLED_AT"):
    owner, _, function = place.rpartition(".")
    setattr(pkgutil.resolve_name(owner), function, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
