"""Runs in the guest. It reads commands from the second serial port, and writes back their results, as lines of JSON."""

import json
import subprocess
import tempfile
import tty

with open("/dev/ttyS1", "rb") as requests, open("/dev/ttyS1", "w", buffering=1) as answers:
    tty.setraw(requests)
    print("booted", file=answers)
    for line in requests:
        # A daemon that a command starts would keep a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            command = ["timeout", "240", *json.loads(line)]
            code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
            stdout.seek(0)
            stderr.seek(0)
            printed = (file.read().decode(errors="replace") for file in (stdout, stderr))
            print(json.dumps([code, *printed]), file=answers)
