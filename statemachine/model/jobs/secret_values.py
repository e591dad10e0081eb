"""The table of secrets. It is apart from the commands in `secrets.py`, so that the job reconciler can read it."""

from statemachine.kernel import App, Record

app = App("raftctl.secrets")

MAX_VALUE = 64 * 2**10


class Secret(Record):
    """A stored secret. Its `repr` hides the value, to keep it out of logs and errors."""

    value: bytes
    version: int

    def __repr__(self) -> str:
        return "Secret(...)"


secrets = app.table("secrets", Secret, sensitive=True)
