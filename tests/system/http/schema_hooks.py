"""Keeps generated requests from reaching outside the test, by a webhook or a disk, and from waiting without end."""

import schemathesis

_LEFT_OUT = "notify", "size", "path", "timeout", "wait"


def _confined(body):
    if isinstance(body, list):
        return list(map(_confined, body))
    return {name: part for name, part in body.items() if name not in _LEFT_OUT} if isinstance(body, dict) else body


@schemathesis.hook
def before_call(_context, case, _options):
    case.body = _confined(case.body)
