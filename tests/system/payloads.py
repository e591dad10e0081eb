"""Payloads that a test can hold back and watch."""

from tests.system.processes import eventually


class Gate:
    """Its command records each run, waits until the gate is open, and then runs a shell script."""

    def __init__(self, directory):
        self._runs, self._open = directory / "runs", directory / "open"
        self._runs.touch()

    def command(self, then="true"):
        record = f'echo "$RAFTCTL_SLOT $RAFTCTL_NODE $$" >> {self._runs}'
        return ["sh", "-c", f"{record}; until [ -e {self._open} ]; do sleep 0.05; done; {then}"]

    def open(self):
        self._open.touch()

    def runs(self):
        """The slot, node and process ID of each run so far."""
        return [(int(slot), node, int(pid)) for slot, node, pid in map(str.split, self._runs.read_text().splitlines())]

    def await_runs(self, count=1):
        eventually(lambda: len(self.runs()) >= count)
        return self.runs()
