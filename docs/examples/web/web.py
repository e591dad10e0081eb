"""A web server that replies with its version and its node's name. It uses only two variables from raftctl."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = f"version {os.environ['VERSION']} on {os.environ['RAFTCTL_NODE']}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Log nothing, because health checks would fill the log."""


ThreadingHTTPServer(("", int(os.environ["RAFTCTL_PORT_HTTP"])), Handler).serve_forever()
