"""The app that is in the recorded data directories and backups. Like any released app, it must not change."""

import statemachine as sm

app = sm.App("piggy")


class Account(sm.Record):
    balance: int = 0


accounts = app.table("accounts", Account)


@app.command
def deposit(tx: sm.Transaction, name: str, amount: int) -> int:
    balance = (tx.get(accounts, name) or Account()).balance + amount
    tx.put(accounts, name, Account(balance))
    return balance
