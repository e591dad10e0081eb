"""The one check that keeps what needs Linux from failing obscurely elsewhere. A remote client runs on any system."""

import sys

from statemachine.kernel.errors import Error


def require_linux(subject: str) -> None:
    """Raise an error that names `subject`, unless this is Linux."""
    if sys.platform != "linux":
        raise Error(
            f"{subject} needs Linux, and this system is {sys.platform}.\n"
            "From here, use a remote cluster, with the credentials that `raftctl user add` writes.",
            code="needs_linux",
        )
