"""A scripted OpenID Connect issuer on loopback, which mints tokens for anybody.

def test_something(serve, issuer):
    gateway = serve(identity=issuer.settings, roles={"staff": STAFF})
    alice = gateway.using(issuer.token("alice", groups=["finance"]))
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

AUDIENCE = "toolway"
CLIENT_ID = "dashboard"
CLIENT_SECRET = "the-dashboards-secret"
STAFF = {"groups": ["*"], "models": ["*"], "tools": ["*"]}
"""A role that gives everybody every model and tool."""


class ScriptedIssuer:
    """`requests` has the path of each request. While `is_away`, it answers 503. A browser that is sent to it comes back
    at once, signed in with the claims `at_the_browser`."""

    def __init__(self):
        self.requests = []
        self.is_away = False
        self.at_the_browser = {"sub": "alice", "groups": []}
        self.keys = {}
        self._codes = {}
        self.rotate()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def settings(self):
        """For `identity` in toolway.yaml."""
        return {"issuer": self.url, "audience": AUDIENCE, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}

    def token(self, user="alice", groups=(), *, seconds=600, headers=None, **claims):
        """Signed with the newest key. A claim that is given as None is left out."""
        now = time.time()
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": user, "groups": groups, "iat": int(now), "exp": now + seconds}
        payload = {name: value for name, value in (usual | claims).items() if value is not None}
        kid, (key, algorithm) = list(self.keys.items())[-1]
        return jwt.encode(payload, key, algorithm, {"kid": kid} | (headers or {}))

    def rotate(self, key=None, algorithm="ES256", *, keep_old=True):
        if not keep_old:
            self.keys = {}
        self.keys[secrets.token_hex(4)] = (key or ec.generate_private_key(ec.SECP256R1()), algorithm)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, path, fields, authorization):
        """A status, and a body or the place to go."""
        self.requests.append(path)
        if self.is_away:
            return 503, {}
        if path == "/.well-known/openid-configuration":
            paths = {"jwks_uri": "/keys", "authorization_endpoint": "/authorize", "token_endpoint": "/token"}
            return 200, {"issuer": self.url} | {name: self.url + each for name, each in paths.items()}
        if path == "/keys":
            return 200, {"keys": [_public(kid, *each) for kid, each in self.keys.items()]}
        if path == "/authorize":
            code = secrets.token_hex(8)
            self._codes[code] = fields
            return 302, f"{fields['redirect_uri']}?{urlencode({'code': code, 'state': fields['state']})}"
        if path == "/token":
            return self._redeem(fields, authorization)
        return 404, {}

    def _redeem(self, fields, authorization):
        if authorization != "Basic " + base64.b64encode(f"{CLIENT_ID}:{CLIENT_SECRET}".encode()).decode():
            return 401, {"error": "invalid_client"}
        asked = self._codes.pop(fields["code"], None)
        digest = hashlib.sha256(fields["code_verifier"].encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if not asked or (asked["code_challenge"], asked["redirect_uri"]) != (challenge, fields["redirect_uri"]):
            return 400, {"error": "invalid_grant"}
        if "resource" in asked:  # an MCP client, which wants a token for the gateway
            return 200, {"access_token": self.token(**self.at_the_browser), "token_type": "Bearer"}
        claims = {"aud": CLIENT_ID, "nonce": asked["nonce"]} | self.at_the_browser
        return 200, {"id_token": self.token(**claims), "access_token": "opaque", "token_type": "Bearer"}


def _public(kid, key, algorithm):
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": kid}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        form = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        fields = dict(parse_qsl(form or url.query))
        status, answer = self.server.issuer.answer(url.path, fields, self.headers.get("authorization"))
        body = json.dumps(answer).encode()
        self.send_response(status)
        if status == 302:
            self.send_header("location", answer)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    started = ScriptedIssuer()
    yield started
    started.close()
