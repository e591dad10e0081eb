"""A task that needs 25 s to stop, and then writes what it saw to the file that is named by its first argument.

Its other arguments are folders that should still be mounted by then. A second attempt succeeds at once.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

if os.environ["RAFTCTL_ATTEMPT"] == "1":
    record, signals = Path(sys.argv[1]), []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(time.monotonic()))
    record.write_text(json.dumps({"finished": False}))
    while not signals or time.monotonic() < signals[0] + 25:
        time.sleep(0.5)
    seen = {
        "finished": True,
        "signals": len(signals),
        "unmounted": [folder for folder in sys.argv[2:] if not os.path.ismount(folder)],
        "has_network": "192.0.2.1" in subprocess.getoutput("ip address"),
    }
    record.write_text(json.dumps(seen))
