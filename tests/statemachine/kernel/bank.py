"""A small app, as a user would write one."""

from statemachine import App, Record, Rejected, Transaction

app = App("bank")


class Account(Record):
    balance: int = 0


accounts = app.table("accounts", Account)
in_credit = accounts.index("in_credit", lambda account: account.balance or None)


@app.command
def deposit(tx: Transaction, name: str, amount: int = 1) -> int:
    balance = (tx.get(accounts, name) or Account()).balance + amount
    if balance < 0:
        raise Rejected("insufficient funds")
    tx.put(accounts, name, Account(balance))
    return balance


@app.command
def close(tx: Transaction, name: str) -> Account | None:
    return tx.delete(accounts, name)


@app.command
def merge(tx: Transaction, source: str, target: str, fee: int) -> int:
    """Makes every kind of write before it can fail."""
    tx.next_token()
    deposit(tx, "fees", fee)
    deposit(tx, target, close(tx, source).balance)
    return deposit(tx, target, -fee)


@app.command
def statement(tx: Transaction, size: int) -> bytes:
    deposit(tx, "fees")
    return bytes(size)


def balances(view):
    return {name: account.balance for name, account in view.items(accounts)}
