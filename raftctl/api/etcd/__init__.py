"""The front end that serves etcd's v3 API, as gRPC and as JSON on one port. It runs as a child process of the daemon.

The front end holds no rules. It works out who the caller is, translates each request, and sends it to the manager on
that caller's behalf. Read `methods.py` for what is served, and `backend.py` for the connection to the manager.
`transport/` speaks HTTP, `grpc.py` and `json_gateway.py` speak the two protocols, and `services/` answers the calls.

This package needs the extra `etcd`. It may import the library's client, protocol and model, but not the replica.
"""
