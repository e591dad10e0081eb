"""What the next release might add: another version of a built-in command."""

from statemachine import Transaction
from statemachine.model.kv import store as kv


def put(tx: Transaction, key: str, value: bytes, times: int) -> int:
    return kv.put(tx, key, value * times)
