"""Moves each of an app's tables to a new version once every manager has it, and migrates its rows in bounded steps.

A manager declares its tables before its commands. So by the time that a new command may be logged, the tables that it
writes have their new versions. `kernel/versions/` explains how a manager works with a table until then.
"""

from itertools import islice

from statemachine.kernel import App, AsyncLeadership, Record, Transaction, View
from statemachine.kernel.versions import shapes, stored
from statemachine.kernel.versions.stored import Schema
from statemachine.model import events
from statemachine.model.cluster import nodes

app = App("raftctl.migrations")

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 200, 256 * 2**10


class TableSet(Record):
    """The name and the schema of each table that a manager's apps have."""

    tables: tuple[tuple[str, Schema], ...] = ()


table_sets = app.table("table_sets", TableSet)


def own_tables(view: View) -> TableSet:
    return TableSet(tuple((table.name, stored.schema_of(table)) for table in stored.app_tables(view)))


@app.command(name="declare", quota=False)
def declare(tx: Transaction, node_id: str, tables: TableSet) -> None:
    """Store the tables that a manager's code has."""
    if nodes.require(tx, node_id).role == nodes.MANAGER:
        tx.put(table_sets, node_id, tables)
        _adopt_agreed_schemas(tx)


def forget(tx: Transaction, node_id: str) -> None:
    """Stop waiting for a node that is no longer a manager. Its commands must have been forgotten already."""
    tx.delete(table_sets, node_id)
    _adopt_agreed_schemas(tx)


def _adopt_agreed_schemas(tx: Transaction) -> None:
    """Store each table in the latest version that all managers have, with the fields that all of them have."""
    declared = {node_id: dict(table_set.tables) for node_id, table_set in tx.items(table_sets)}
    if not declared or any(node_id not in declared for node_id, _ in tx.items(nodes.command_sets)):
        return
    for name in next(iter(declared.values())):
        schemas = [tables[name] for tables in declared.values() if name in tables]
        agreed = min(schemas, key=lambda schema: (schema.version, len(schema.shape), _count_kinds(schema)))
        if len(schemas) == len(declared) and _follows(current := tx.get(stored.storage, name), agreed):
            if current and current.version < agreed.version:
                tx.put(stored.earlier_schemas, (name, current.version), current)
                events.record(
                    tx, "node", "cluster", f"now stores table {name} in version {agreed.version}", code="table_migrated"
                )
            tx.put(stored.storage, name, agreed)
    stored.require_fit(tx)


def _count_kinds(schema: Schema) -> int:
    return sum(len(place.kinds) for place in schema.shape)


def _follows(current: Schema | None, agreed: Schema) -> bool:
    if current is None or current.version != agreed.version:
        return current is None or current.version < agreed.version
    return current != agreed and not shapes.difference(current.shape, agreed.shape, shapes.RECORD)


@app.command(name="migrate_rows", quota=False)
def migrate_rows(tx: Transaction, name: str) -> None:
    """Store the next rows of a table in its storage version."""
    for table in (each for each in stored.app_tables(tx) if each.name == name):
        size = 0
        for key, row in list(islice(stored.unmigrated(tx, table), _ROWS_AT_ONCE)):
            if size < _BYTES_AT_ONCE:
                stored.migrate_row(tx, table, key)
                size += len(row.encoded)


@app.while_leader
async def migrate_tables(leader: AsyncLeadership) -> None:
    """Propose `migrate_rows` while a table has rows in a version before its storage version."""
    async for _ in leader.changes(stored.storage):
        for table in stored.app_tables(leader.view):
            while any(stored.unmigrated(leader.view, table)):
                await leader.call(migrate_rows, table.name)
