"""Reaching one provider: its credentials, a private CA, and a proxy."""

import base64
import select
import socket
import socketserver
import ssl
import threading

import pytest
import trustme

from tests.support.model import fail, say, whole


def test_azures_key_header_extra_headers_and_query_go_with_every_request(serve, model):
    azure = {"api_key_header": "api-key", "query": {"api-version": "2024-10-21"}, "headers": {"X-Team": "blue"}}
    gateway = serve(upstream=azure | {"base_url": f"{model.url}/deployments/big/"})
    model.will(say("Hello."), whole({}))

    gateway.chat("Hi")
    gateway.http.post("/v1/embeddings?api-version=1", json={"model": "small"})

    assert model.requests[0].path == "/v1/deployments/big/chat/completions"
    for request in model.requests:
        assert (request.headers["api-key"], request.headers["x-team"]) == ("upstream-secret", "blue")
        assert (request.query, request.headers.get("authorization")) == ({"api-version": "2024-10-21"}, None)


def test_a_redirect_is_not_followed_with_our_key(gateway, model, new_model):
    model.will(fail(307, headers={"location": f"{new_model().url}/chat/completions"}))

    assert gateway.post_chat().status_code == 502


@pytest.fixture
def private(new_model, tmp_path):
    """A model behind TLS, and the settings that trust it."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    model = new_model(ssl_context=context)
    model.always(say("Hello."))
    return {"base_url": model.url, "ca_file": "ca.pem"}


def test_a_private_ca_is_trusted_only_where_it_is_named(serve, private):
    assert serve(upstream=private).chat("Hi").text == "Hello."
    assert "set ca_file" in serve(upstream=private | {"ca_file": None}).post_chat().json()["error"]["message"]


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        self.server.heads.append(head)
        if base64.b64encode(b"ann:proxy-secret") not in head:
            self.wfile.write(b"HTTP/1.1 407 Who are you\r\ncontent-length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", int(head.split()[1].split(b":")[1]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.heads = True, []
        server.url = f"http://ann:proxy-secret@127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("HTTPS_PROXY", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_https_proxy_is_used_unless_no_proxy_names_the_host(serve, private, proxy, monkeypatch):
    assert serve(upstream=private).chat("Hi").text == "Hello."
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert serve(upstream=private).chat("Hi").text == "Hello."

    [head] = proxy.heads
    assert head.startswith(b"CONNECT 127.0.0.1:")
    assert b"upstream-secret" not in head


def test_a_proxys_refusal_is_reported_without_its_password(serve, private, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("proxy-secret", "wrong-secret"))

    response = serve(upstream=private).post_chat()

    assert response.json()["error"]["message"] == "The upstream 'main' could not be reached: the proxy answered 407"
