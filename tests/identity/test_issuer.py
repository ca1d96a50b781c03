"""Which tokens are the issuer's, and what happens when it changes its keys or is away."""

import base64
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from gateway import Config
from gateway.errors import ConfigError
from tests.support.gateways import toolway, write_config
from tests.support.issuer import STAFF

pytestmark = pytest.mark.slow

OPS = {"name": "ops", "key": "admin-secret-for-tests", "admin": True}


@pytest.fixture
def start(serve, issuer):
    return lambda **identity: serve(identity=issuer.settings | identity, roles={"staff": STAFF}, keys=[OPS])


def answer_to(gateway, token):
    return gateway.http.get("/api/tools", headers={"authorization": f"Bearer {token}".encode()})


def status_of(gateway, token):
    return answer_to(gateway, token).status_code


def encoded(part):
    data = part if isinstance(part, bytes) else json.dumps(part).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def test_a_bad_token_gets_401_with_the_reason_and_is_never_quoted(start, issuer, caplog):
    gateway = start()
    good = issuer.token("alice")
    head, body, signature = good.split(".")
    claims = jwt.decode(good, options={"verify_signature": False})
    [(kid, (key, _))] = issuer.keys.items()
    unsigned = f"{encoded({'alg': 'HS256', 'kid': kid})}.{body}"
    published = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    bad = [
        (issuer.token(seconds=-1), "expired"),
        (issuer.token(exp=None), "no claim 'exp'"),
        (issuer.token(nbf=time.time() + 3600), "has not begun"),
        (issuer.token(aud="another"), "audience"),
        (issuer.token(aud=None), "no claim 'aud'"),
        (issuer.token(iss=issuer.url[:-1]), "issuer is not"),
        (issuer.token(None), "names nobody"),
        (issuer.token(" "), "names nobody"),
        (issuer.token(["alice"]), "names nobody"),
        (f"{head}.{encoded(claims | {'sub': 'bob'})}.{signature}", "keys signed it"),
        (jwt.encode(claims, ec.generate_private_key(ec.SECP256R1()), "ES256", {"kid": kid}), "keys signed it"),
        (f"{encoded({'alg': 'none'})}.{body}.", "public-key algorithm"),
        (f"{unsigned}.{encoded(hmac.digest(published, unsigned.encode(), 'sha256'))}", "public-key algorithm"),
        (f"{encoded({'alg': ['ES256']})}.{body}.{signature}", "not valid"),
        (f"{encoded({'alg': 'ES256', 'kid': {}})}.{body}.{signature}", "well-formed"),
        (f"{encoded(b'{' + json.dumps('a').encode() + b':' + b'[' * 5000)}.{body}.{signature}", "well-formed"),
        ("eyé.é.é", "well-formed"),
    ]

    assert status_of(gateway, good) == 200
    assert status_of(gateway, issuer.token(aud=["another", "toolway"], iat=time.time() + 20)) == 200
    for token, reason in bad:
        response = answer_to(gateway, token)
        assert (response.status_code, reason in response.text) == (401, True), response.text
        assert response.headers["www-authenticate"].startswith("Bearer")
        assert token not in response.text + caplog.text


def test_an_issuer_closes_a_gateway_that_has_no_keys(serve, issuer):
    gateway = serve(identity=issuer.settings, roles={"staff": STAFF | {"groups": ["staff", "team-*"]}})

    assert gateway.http.get("/api/tools").status_code == 401
    assert [status_of(gateway, issuer.token(groups=each)) for each in ("staff", ["team-a"])] == [200, 200]
    assert [status_of(gateway, issuer.token(groups=each)) for each in (["*"], [], None, [{}])] == [403] * 4


def test_the_claims_are_read_where_the_settings_say(serve, issuer):
    identity = issuer.settings | {"user_claim": "email", "groups_claim": "https://example.com/access.roles"}
    gateway = serve(identity=identity, roles={"staff": STAFF | {"groups": ["staff"]}})
    claims = {"email": "ann@example.com", "https://example.com/access": {"roles": ["staff"]}}

    assert gateway.using(issuer.token(**claims)).create_session()["user"] == "ann@example.com"
    assert status_of(gateway, issuer.token(**claims, email_verified=False)) == 401


def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(start, issuer):
    gateway = start()
    first = issuer.token()
    assert status_of(gateway, first) == 200

    issuer.rotate(rsa.generate_private_key(65537, 2048), "PS256")
    assert [status_of(gateway, each) for each in (issuer.token(), first)] == [200, 200]
    issuer.rotate(ed25519.Ed25519PrivateKey.generate(), "EdDSA", keep_old=False)
    assert [status_of(gateway, each) for each in (issuer.token(), first)] == [200, 401]


def test_unknown_keys_cause_few_fetches(start, issuer):
    gateway = start()
    tokens = [issuer.token(headers={"kid": f"unknown-{number}"}) for number in range(100)]
    began = time.monotonic()

    with ThreadPoolExecutor(4) as pool:
        statuses = set(pool.map(lambda token: status_of(gateway, token), tokens))

    assert statuses == {401}
    assert issuer.requests.count("/keys") <= 4 + (time.monotonic() - began) / 5


def test_while_the_issuer_is_away_known_keys_work_and_others_get_503(start, issuer):
    gateway = start()
    assert status_of(gateway, issuer.token()) == 200
    issuer.is_away = True
    gateway.run(gateway.kit.access.issuer.refresh())
    started_meanwhile = start()

    assert status_of(gateway, issuer.token("bob")) == 200
    assert status_of(started_meanwhile, OPS["key"]) == 200
    refusal = answer_to(started_meanwhile, issuer.token())
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "issuer_unavailable")
    issuer.is_away = False
    assert status_of(started_meanwhile, issuer.token()) == 200


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"identity": {"issuer": "http://login.example.com", "audience": "a"}}, "must begin with https://"),
        ({"identity": {"issuer": "https://login.example.com"}}, "audience"),
        ({"roles": {"staff": STAFF}}, "identity is not"),
        ({"keys": [OPS | {"name": "identity"}]}, "kept for the issuer's people"),
        ({"keys": [OPS | {"name": "identity:0a"}]}, "kept for the issuer's people"),
    ],
)
def test_unsafe_settings_stop_start_up(settings, problem, tmp_path, model):
    with pytest.raises(ConfigError, match=problem):
        Config.from_env(write_config(tmp_path, model, settings), environ={})


def test_check_tries_the_issuer_and_explains_a_token(issuer, model, tmp_path):
    roles = {"staff": STAFF | {"usd_per_day": 2}, "finance": {"groups": ["finance"], "approver": ["refund*"]}}
    write_config(tmp_path, model, {"identity": issuer.settings, "roles": roles})
    token = issuer.token("alice", ["finance"])

    explained = toolway("check", "--token", "-vv", cwd=tmp_path, input=f"{token}\n")
    refused = toolway("check", "--token", cwd=tmp_path, input=issuer.token(aud="another"))
    issuer.is_away = True
    away = toolway("check", cwd=tmp_path)

    assert explained.returncode == 0, explained.stdout
    for line in ("1 signing key", "is alice's", "Their roles: finance, staff", "usd_per_day=2", "approver of refund*"):
        assert line in explained.stdout
    assert token not in explained.stdout + explained.stderr
    assert (refused.returncode, "aud='another'" in refused.stdout) == (1, True)
    assert (away.returncode, "✗ Issuer" in away.stdout) == (1, True)
