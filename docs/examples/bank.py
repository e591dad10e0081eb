"""A replicated state machine of your own. Start three copies, each with its own directory and the same peers:

export BANK_SECRET=$(python3 -c 'import secrets; print(secrets.token_hex())')
python bank.py data/a 127.0.0.1:7451,127.0.0.1:7452,127.0.0.1:7453
"""

import os
import sys

import statemachine as sm

app = sm.App("bank")


class Account(sm.Record):
    balance: int = 0


accounts = app.table("accounts", Account)


@app.command
def deposit(tx: sm.Transaction, name: str, amount: int) -> int:
    balance = (tx.get(accounts, name) or Account()).balance + amount
    if balance < 0:
        raise sm.Rejected("insufficient funds")
    tx.put(accounts, name, Account(balance))
    return balance


def main(data_dir: str, peers: str) -> None:
    with sm.Replica.start(data_dir, app, peers=peers.split(","), secret=os.environ["BANK_SECRET"]) as node:
        print("Type an amount to deposit.", flush=True)
        for line in sys.stdin:
            try:
                print("The balance is", node.call(deposit, "ada", int(line)), flush=True)
            except sm.Rejected as refusal:
                print("Refused:", refusal, flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3 or "BANK_SECRET" not in os.environ:
        sys.exit(__doc__)
    main(*sys.argv[1:])
