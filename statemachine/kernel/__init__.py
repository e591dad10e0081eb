"""The deterministic core: tables, transactions, commands, request IDs, snapshots' encoding and digests."""
