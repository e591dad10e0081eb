"""Checks that the optional packages of a front end are installed, without importing them."""

import importlib.util

from statemachine.kernel.errors import Invalid

_MODULES = {"etcd": ("hpack", "google", "google.protobuf"), "web": ("litestar", "uvicorn", "jinja2")}


def require(extra: str, feature: str, alternative: str = "") -> None:
    """Raise `Invalid`, with the command that installs an extra, unless it is installed."""
    if not all(map(importlib.util.find_spec, _MODULES[extra])):
        advice = f"Run `pip install 'raftctl[{extra}]'`{alternative and ', or ' + alternative}."
        raise Invalid(f"{feature} needs more packages.\n{advice}", code="extra_missing")
