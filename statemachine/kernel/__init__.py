"""The deterministic state machine: tables, transactions, commands, request deduplication, snapshots and digests.

The kernel imports nothing else from the library, and uses no clock, randomness, I/O or logger. Read `app.py` first, for
what an app declares, and then `machine.py`, which applies a log entry.

Users hold the kernel's apps, tables and views. The attributes that users should not see begin with an underscore, and
the modules in this folder share them. The rest of the library reaches them through functions.
"""
