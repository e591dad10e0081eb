"""raftctl's transport layer: addresses, certificates, framing, and links over TLS, Unix sockets and memory.

A link carries whole frames in order between two processes, and a channel adds requests and replies on top of a link.
This package knows nothing about Raft or what the messages mean, and imports neither `statemachine` nor `raftctl`.

Read `link.py` first, then `channel.py`. `tls.py`, `unix.py` and `memory.py` are the three kinds of link.
"""
