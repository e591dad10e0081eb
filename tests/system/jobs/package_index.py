"""Wheels that a test builds, and a package index on loopback that serves them."""

import base64
import contextlib
import io
import tarfile
import threading
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER, PASSWORD = "ada", "index-pa55word"


def wheel(name, version, source="", requires=()):
    """The name and the content of a wheel with one module, whose `VERSION` is its version."""
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{source}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def source_package(name, code):
    """A source distribution whose build runs `code`. The module that it installs has whatever that put in `FOUND`."""
    file, content = wheel(name, "1.0")
    backend = f"""
import io, os, zipfile
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    scope = {{"FOUND": None}}
    exec({code!r}, scope)
    with zipfile.ZipFile(io.BytesIO({content!r})) as old, zipfile.ZipFile(f"{{wheel_directory}}/{file}", "w") as new:
        for path in old.namelist():
            new.writestr(path, f"FOUND = {{scope['FOUND']!r}}" if path.endswith(".py") else old.read(path))
    return {file!r}
"""
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        metadata = f"Metadata-Version: 2.2\nName: {name}\nVersion: 1.0\n"
        for path, text in {"backend.py": backend, "pyproject.toml": project, "PKG-INFO": metadata}.items():
            entry = tarfile.TarInfo(f"{name}-1.0/{path}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", packed.getvalue()


class Index:
    """Serves its packages to anyone under /open/, and only with a password under /private/."""

    def __init__(self):
        self.files, self.pages_read, self.held = {}, Counter(), {}
        """`held` has an event for each project whose page is not served until that is set."""

    def add(self, *packages):
        self.files |= dict(packages)

    def url(self, area="open", password=PASSWORD):
        return f"http://{f'{USER}:{password}@' * (area == 'private')}127.0.0.1:{self.port}/{area}/"

    @contextlib.contextmanager
    def serving(self):
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, kind, body = index._answer(self.path, self.headers.get("Authorization"))
                with contextlib.suppress(ConnectionError):
                    self.send_response(status)
                    self.send_header("Content-Type", kind)
                    self.send_header("Content-Length", str(len(body)))
                    self.send_header("Cache-Control", "no-store")
                    self.end_headers()
                    self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.port = server.server_port
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield self
            finally:
                for event in self.held.values():
                    event.set()
                server.shutdown()

    def _answer(self, path, authorization):
        area, *_, name = path.strip("/").split("/")
        if area == "private" and authorization != "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            return 401, "text/plain", b""
        if name in self.files:
            return 200, "application/octet-stream", self.files[name]
        self.pages_read[name] += 1
        if name in self.held:
            self.held[name].wait()
        links = "".join(f'<a href="../{file}">{file}</a>' for file in self.files if file.startswith(f"{name}-"))
        return 200 if links else 404, "text/html", links.encode()


def point_at(cluster, url):
    """Make the index at `url` the only one that a cluster's daemons know, as a private pip.conf in their home."""
    for name in [name for name in cluster.env if name.startswith(("PIP_", "UV_", "XDG_")) or "proxy" in name.lower()]:
        del cluster.env[name]
    cluster.env["XDG_CONFIG_DIRS"] = str(cluster.root / "xdg")
    path = cluster.root / ".config/pip/pip.conf"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"[global]\nindex-url = {url}\nextra-index-url = {cluster.root / 'missing'}\n")
    path.chmod(0o600)
