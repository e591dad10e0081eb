"""Carries a client's commands, queries and watches to a gateway, through elections and lost connections.

Read `client.py` first. `writer.py` makes each write take effect at most once, `reader.py` batches queries, and
`connection.py` reconnects. These modules may import `protocol`, `runtime`, `model`, `kernel` and `transports`.
"""
