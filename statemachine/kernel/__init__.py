"""The deterministic core: tables, transactions, commands, request IDs, snapshots' encoding and digests.

Users hold its apps, tables and views. What they need not see of those begins with an underscore, and is shared among
the modules here. The rest of the library reaches it through functions.
"""
