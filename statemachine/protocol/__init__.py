"""The wire protocol that clients, runners and managers use to talk to a gateway.

A connection begins with `handshake.py`. After that, `rpc.py` sends the requests that `requests/` defines, and
`dispatch.py` answers them. Read `rpc.py` first. This folder may import `runtime`, `model`, `kernel` and `transports`.
"""
