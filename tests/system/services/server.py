"""A web server that dies at SIGTERM, even during a request. A file called `sick` makes it unhealthy."""

import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VERSION = os.environ["VERSION"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.05 if self.path == "/slow" else 0)
        self.send_response(500 if VERSION == "broken" or os.path.exists("sick") else 200)
        self.send_header("Content-Length", str(len(VERSION)))
        self.end_headers()
        self.wfile.write(VERSION.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("", int(os.environ["RAFTCTL_PORT_HTTP"])), Handler).serve_forever()
