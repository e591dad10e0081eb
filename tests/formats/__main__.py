"""`make formats`: records what this release stores, into a new folder under `released/`."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import msgspec

from statemachine.version import VERSION
from tests.formats import logs, record_directories, record_logs
from tests.formats.releases import FACTS, HERE, LOGS

release = HERE / "released" / VERSION
if release.exists():
    sys.exit(f"{release} exists, and what was released must stay as it is. Raise the version first.")
recorded = record_logs.record()
release.mkdir(parents=True)
logs.write(release / LOGS, recorded)
with tempfile.TemporaryDirectory(prefix="raftctl-") as scratch:
    end = asyncio.run(record_directories.replayed(record_directories.record(release, Path(scratch))))
forms = {name: msgspec.to_builtins(command.signature) for name, command in sorted(logs.APP.commands.items())}
(release / FACTS).write_text(json.dumps({"end_of_log": end, "forms": forms}, sort_keys=True) + "\n")
