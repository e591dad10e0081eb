"""A manager's API server: it accepts connections, authorizes requests and answers them.

Read `gateway.py` first, then `authorization.py` and `handlers.py`. These modules may import the rest of `replica`
except `member.py`, which wires them together, and the layers below `replica`.
"""
