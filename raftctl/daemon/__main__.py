"""A daemon in the background. It reads its orders on stdin, and writes its progress on stdout."""

import contextlib
import os
import sys

import msgspec
from loguru import logger

from raftctl.daemon import event_loop
from raftctl.daemon.config import DaemonConfig, Failed, Progress
from raftctl.daemon.main import serve
from statemachine.kernel import errors


def _tell(progress: Progress) -> None:
    with contextlib.suppress(OSError):  # Whoever started the daemon may have gone.
        os.write(sys.stdout.fileno(), msgspec.json.encode(progress) + b"\n")


def main() -> int:
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=DaemonConfig)
    try:
        event_loop.run(serve(orders, _tell, foreground=False))
    except errors.Error as error:
        _tell(Failed(*errors.to_wire(error)))
    except Exception as error:
        logger.exception("crashed")
        _tell(Failed(errors.number_of(errors.Error), f"the daemon crashed: {error!r}"))
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
