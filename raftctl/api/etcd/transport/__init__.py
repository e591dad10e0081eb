"""Serves HTTP/1.1 and HTTP/2 on one port, and hands each request to a handler as an `Exchange`.

gRPC servers cannot share a port with HTTP/1.1 or end its TLS, and the HTTP/2 libraries for Python take more CPU time
for one call than etcd does for a whole put. So `http2.py` handles the frames itself, and leaves header compression to
`hpack`. Read `exchange.py` first. These modules know nothing of etcd.
"""
