"""Lets the records of an app's tables change from one version of the app to the next.

An app is upgraded one manager at a time, and all replicas must have the same digest throughout. So the state records
each table's *storage version*, which changes only when every manager has declared a later one. A manager whose code is
ahead holds the rows as its own records, but hashes and saves them as the storage version has them. It upgrades a row
when it loads it, and downgrades one that a command writes. Until the storage version changes, any manager can therefore
go back to the earlier code, or load another's snapshot. After that, the rows are migrated in bounded steps.

Read `stored.py` first. `shapes.py` describes a record's fields, and `conversion.py` converts one row.
"""
