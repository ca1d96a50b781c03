"""Scripted web sites on loopback, which record what they are sent."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=sent.decode())
        )
        status, headers, body = self.server.pages.get(self.path.partition("?")[0], (404, {}, b""))
        if status is None:
            return
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with suppress(ConnectionError):
            for chunk in [body] if isinstance(body, bytes) else body:
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.requests = {}, []
        self.port = self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http{'s' if tls else ''}://{self.host}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def page(self, path, body="", status=200, **headers):
        """Serve text, bytes or an iterable of bytes at `path`, and return its URL. With no status, hang up."""
        body = body.encode() if isinstance(body, str) else body
        self.pages[path] = status, {"content_type": "text/plain"} | headers, body
        return self.url + path


@contextmanager
def serving(tls=None):
    with Site(tls) as site:
        threading.Thread(target=site.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
