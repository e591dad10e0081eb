"""The HTTP API, and the server that it shares with the dashboard.

It runs as a child process of the daemon for `--http` (`__main__.py`), and in the command's own process for `raftctl
ui`. It holds no rules: each request is made with the caller's own client, and the gateway checks it. Read `app.py`
first. A request passes through `server.py`, then `guard.py`, and then reaches a handler in `routes/`.

This package needs the extra `web`. It may import the library's client, protocol and model, but not the replica.
"""
