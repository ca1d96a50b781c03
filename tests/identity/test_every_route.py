"""Every route, as each kind of principal. A route that has no row here fails the test."""

import re

import pytest

from gateway.dashboard.app import create_app
from tests.support.gateways import InProcess, write_config
from tests.support.issuer import STAFF, ScriptedIssuer
from tests.support.model import ScriptedModel, say, whole

pytestmark = pytest.mark.slow

KEYS = {
    "admin key": {"admin": True},
    "key": {},
    "approver key": {"approver": ["refund"], "models": [], "relay_paths": []},
    "auditor key": {"auditor": True, "models": [], "relay_paths": []},
    "key of one user": {"user": "me"},
    "key of the token": {},
    "key of the pinned token": {},
}
ROLES = {
    "admin": STAFF | {"groups": ["admin"], "admin": True, "collections": ["*"], "relay_paths": ["embeddings"]},
    "staff": STAFF | {"groups": ["staff"], "relay_paths": ["embeddings"]},
    "approver": {"groups": ["approver"], "approver": ["refund"], "tools": ["calculator"]},
    "auditor": {"groups": ["auditor"], "auditor": True, "tools": ["calculator"]},
}

ADMINS = {"admin key", "admin"}
AUDITORS = ADMINS | {"auditor key", "auditor"}
APPROVERS = ADMINS | {"approver key", "approver"}
WITH_A_MODEL = ADMINS | {"key", "key of one user", "staff"}
PEOPLE = set(ROLES)
HOLDERS = AUDITORS | APPROVERS | WITH_A_MODEL
"""Of a key or a role."""
UNPINNED = HOLDERS | {"token"}
KNOWN = UNPINNED | {"pinned token"}
CHATTERS = WITH_A_MODEL | {"token", "pinned token"}
ANYBODY = KNOWN | {"stranger", "person with no role"}
NOBODY = set()
"""The route has a proof of its own, such as a link's ticket, and no key stands in for that."""

API = {
    "POST /v1/chat/completions": CHATTERS,
    "POST /v1/messages": CHATTERS,
    "POST /v1/messages/count_tokens": CHATTERS,
    "POST /v1/responses": CHATTERS,
    "POST /v1/responses/input_tokens": CHATTERS,
    "POST /v1/responses/compact": WITH_A_MODEL | {"token"},
    "GET /v1/responses/{response_id}": KNOWN,
    "DELETE /v1/responses/{response_id}": UNPINNED,
    "GET /v1/responses/{response_id}/input_items": KNOWN,
    "POST /v1/responses/{response_id}/cancel": KNOWN,
    "POST /v1/conversations": HOLDERS,
    "GET /v1/conversations/{conversation_id}": KNOWN,
    "POST /v1/conversations/{conversation_id}": UNPINNED,
    "DELETE /v1/conversations/{conversation_id}": HOLDERS,
    "GET /v1/conversations/{conversation_id}/items": KNOWN,
    "POST /v1/conversations/{conversation_id}/items": UNPINNED,
    "GET /v1/conversations/{conversation_id}/items/{item_id}": KNOWN,
    "DELETE /v1/conversations/{conversation_id}/items/{item_id}": UNPINNED,
    "GET /v1/models": KNOWN,
    "GET /v1/models/{model}": KNOWN,
    "GET POST PUT PATCH DELETE /v1/{path}": WITH_A_MODEL,
    "GET POST /mcp": UNPINNED,
    "GET POST /mcp/{agent}": WITH_A_MODEL | {"token"},
    "GET /.well-known/oauth-protected-resource/mcp": ANYBODY,
    "GET /.well-known/oauth-protected-resource/mcp/{agent}": ANYBODY,
    "GET /api/tools": UNPINNED,
    "POST /api/tools/{name}": UNPINNED,
    "GET POST /api/sessions": HOLDERS,
    "GET /api/sessions/{session_id}": UNPINNED,
    "DELETE /api/sessions/{session_id}": HOLDERS,
    "POST /api/sessions/{session_id}/token": HOLDERS,
    "GET /api/sessions/{session_id}/entries": KNOWN,
    "GET /api/sessions/{session_id}/chat": KNOWN,
    "GET /api/sessions/{session_id}/export": HOLDERS,
    "PUT /api/sessions/{session_id}/tools": HOLDERS,
    "PUT DELETE /api/sessions/{session_id}/tools/{name}": HOLDERS,
    "GET /api/sessions/{session_id}/files": KNOWN,
    "GET PUT DELETE /api/sessions/{session_id}/files/{path}": KNOWN,
    "POST /api/session-imports": HOLDERS,
    "GET /api/users": HOLDERS,
    "GET /api/users/{user}/export": HOLDERS,
    "DELETE /api/users/{user}": WITH_A_MODEL | {"approver key"},
    "GET /api/users/{user}/credentials": HOLDERS,
    "PUT DELETE /api/users/{user}/credentials/{name}": HOLDERS,
    "GET /api/users/{user}/connections": HOLDERS,
    "POST DELETE /api/users/{user}/connections/{server}": HOLDERS,
    "GET /api/mcp-servers": ADMINS,
    "POST /api/mcp-servers/{name}/accept": ADMINS,
    "GET /api/approvals": APPROVERS,
    "GET POST /api/approvals/{approval_id}": APPROVERS,
    "GET /api/knowledge/collections": UNPINNED,
    "POST /api/knowledge/search": UNPINNED,
    "GET /api/knowledge/passages/{label}": KNOWN,
    "GET /api/knowledge/status": ADMINS,
    "GET POST DELETE /api/knowledge/documents": ADMINS,
    "GET DELETE /api/knowledge/documents/{doc_id}": ADMINS,
    "DELETE /api/knowledge/refusals": ADMINS,
    "GET PATCH DELETE /api/cache": ADMINS,
    "GET /api/cache/entries": ADMINS,
    "DELETE /api/cache/entries/{entry_id}": ADMINS,
    "GET POST /api/keys": ADMINS,
    "PATCH DELETE /api/keys/{name}": ADMINS,
    "POST /api/keys/{name}/rotate": ADMINS,
    "GET /api/requests": AUDITORS,
    "GET /api/requests/{request_id}": AUDITORS,
    "GET /api/audit": AUDITORS,
    "GET /api/usage": AUDITORS,
    "GET /api/ledger": AUDITORS,
    "GET /metrics": AUDITORS,
    "GET /health": ANYBODY,
    "GET /ready": ANYBODY,
    "GET /docs": ANYBODY,
    "GET /openapi.json": ANYBODY,
    "GET /files/{path}": NOBODY,
    "GET /passages": NOBODY,
    "GET /pictures": NOBODY,
    "GET /chat.js": ANYBODY,
    "GET /chat/{version}/{name}": ANYBODY,
}
DASHBOARD = {
    "GET /dashboard": HOLDERS,  # the Cache page, or else a redirect to their first
    "GET /dashboard/entries": ADMINS,
    "GET /dashboard/traffic": AUDITORS,
    "GET /dashboard/requests": AUDITORS,
    "GET /dashboard/request": AUDITORS,
    "GET /dashboard/spend": AUDITORS,
    "GET /dashboard/audit": AUDITORS,
    "GET /dashboard/approvals": APPROVERS,
    "GET /dashboard/tools": ADMINS,
    "GET /dashboard/tool": ADMINS,
    "GET /dashboard/users": ADMINS,
    "GET /dashboard/sessions": ADMINS,
    "GET /dashboard/session": ADMINS,
    "GET /dashboard/keys": ADMINS,
    "GET /dashboard/key": ADMINS,
    "GET /dashboard/knowledge": ADMINS,
    "POST /dashboard/knowledge/namesakes": ADMINS,
    "POST /dashboard/knowledge/oversized": ADMINS,
    "GET /dashboard/playground": WITH_A_MODEL,
    "POST /dashboard/playground/responses": WITH_A_MODEL,
    "POST /dashboard/playground/responses/{response_id}/cancel": WITH_A_MODEL,
    "POST /dashboard/chat/completions": WITH_A_MODEL,
    "GET /dashboard/servers": ADMINS,
    "GET /dashboard/connections": PEOPLE,
    "GET POST /dashboard/connect": NOBODY,
    "POST /dashboard/connect/{server}": NOBODY,
    "GET /dashboard/connect/{which}/callback": NOBODY,
    "GET /dashboard/static/{name}": ANYBODY,
    "GET /dashboard/sign-in": ANYBODY,
    "POST /dashboard/sign-in": NOBODY,
    "GET /dashboard/authorize": ANYBODY,
    "GET /dashboard/callback": NOBODY,
    "POST /dashboard/sign-out": ANYBODY,
}
MOUNTED = {
    "/api/sessions/{session_id}/files": WITH_A_MODEL,
    "/api/sessions/{session_id}/chat": WITH_A_MODEL,
    "/api/approvals": APPROVERS | WITH_A_MODEL,
    "/api/users/{user}/connections": PEOPLE,
    "/api/users/{user}/credentials": None,
    "/api/users": ADMINS,
    "/api/mcp-servers": ADMINS,
    "/api/requests": AUDITORS,
    "/api/audit": AUDITORS,
    "/api/usage": AUDITORS,
    "/api/ledger": AUDITORS,
    "/api/sessions": ADMINS,
    "/api/session-imports": ADMINS,
    "/api/tools": ADMINS,
    "/api/cache": ADMINS,
    "/api/keys": ADMINS,
    "/api/knowledge": ADMINS,
}
"""The API that is under /dashboard too, by the first of these that a path begins with. Its own row holds too."""


def one_for_each_method():
    for row, admitted in (API | DASHBOARD).items():
        *methods, path = row.split()
        mounted = next((each for start, each in MOUNTED.items() if path.startswith(start)), None)
        for method in methods:
            yield f"{method} {path}", admitted
            if mounted:
                yield f"{method} /dashboard{path}", admitted & mounted


ADMITTED = dict(one_for_each_method())

BODY = {"model": "test-model", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
BODIES = {
    "/v1/chat/completions": BODY,
    "/dashboard/chat/completions": BODY,
    "/v1/messages": BODY,
    "/v1/messages/count_tokens": BODY,
    "/v1/responses": {"model": "test-model", "input": "Hi"},
    "/v1/responses/input_tokens": {"model": "test-model", "input": "Hi"},
    "/v1/responses/compact": {"model": "test-model", "input": "Hi"},
    "/dashboard/playground/responses": {"model": "test-model", "input": "Hi"},
    "/v1/{path}": BODY,
    "/mcp": {"jsonrpc": "2.0", "id": 1, "method": "ping"},
}
"""Any other is empty. A route may find fault with it, but only for those whom it lets in."""
PARAMETERS = {
    "session_id": "s1",
    "conversation_id": "s1",
    "user": "me",
    "name": "calculator",
    "agent": "agent",
    "path": "embeddings",
}
QUERIES = {
    "DELETE /api/knowledge/documents": {"doc_id": "a.md"},
    "DELETE /api/knowledge/refusals": {"name": "a.md"},
    "GET /api/knowledge/passages/{label}": {"doc_id": "a.md"},
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    model, issuer = ScriptedModel(), ScriptedIssuer()
    model.always(lambda request: say("Hi") if "model" in request else whole({}))
    keys = [{"name": name, "key": secret_of(name), **settings} for name, settings in KEYS.items()]
    settings = {"keys": keys, "identity": issuer.settings, "roles": ROLES, "sessions": {"store": "memory"}}
    started = InProcess(write_config(tmp_path_factory.mktemp("routes"), model, settings), [], None)
    started.issuer = issuer
    yield started
    for stop in (started.stop, issuer.close, model.close):
        stop()


def secret_of(name):
    return f"the-secret-of-{name.replace(' ', '-')}"


def client_of(gateway, kind):
    if kind == "stranger":
        return gateway
    if kind in KEYS:
        return gateway.using(secret_of(kind))
    if kind.endswith("token"):
        owner = gateway.using(secret_of(f"key of the {kind}"))
        return gateway.using(owner.create_session("s1", model="test-model" if "pinned" in kind else None)["token"])
    return gateway.using(gateway.issuer.token("me", [kind]))


@pytest.fixture(scope="module")
def routes(gateway):
    """Each method and path, less the types of its parameters. The main app only hands /dashboard on."""
    own = [route for route in gateway.kit.app.litestar.routes if not route.path.startswith("/dashboard")]
    every = [*own, *create_app(gateway.kit).routes]
    return sorted((method, re.sub(r":\w+}", "}", each.path)) for each in every for method in each.methods - {"OPTIONS"})


def row_of(method, path):
    """The model APIs are the same under each of their prefixes."""
    return f"{method} {re.sub(r'^/(openai|anthropic)/', '/', path)}"


def answer(client, method, path):
    row = row_of(method, path)
    body = BODIES.get(row.split()[1], {}) if method != "GET" else None
    query = QUERIES.get(row.replace("/dashboard/api/", "/api/"))
    url = re.sub(r"{(\w+)}", lambda found: PARAMETERS.get(found[1], "absent"), path)
    with client.http.stream(
        method, url, params=query, json=body, headers={"accept": "application/json, text/event-stream"}
    ) as response:
        return response.status_code


def test_every_route_has_a_row_and_every_row_a_route(routes):
    assert {row_of(*route) for route in routes} == set(ADMITTED)


@pytest.mark.parametrize("kind", sorted(ANYBODY))
def test_a_route_lets_in_those_of_its_row_and_nobody_else(gateway, routes, kind):
    client = client_of(gateway, kind)
    wrong = {}

    for route in routes:
        admitted = ADMITTED.get(row_of(*route), NOBODY)
        status = answer(client, *route)
        if kind in admitted:
            is_right = status < 500 and status not in (401, 403)
        elif admitted is NOBODY:
            is_right = status in (401, 403)
        else:
            is_right = status == (401 if kind == "stranger" else 403)
        if not is_right:
            wrong[route] = status

    assert wrong == {}


def test_no_route_of_a_session_or_a_user_leads_to_another_persons(gateway, routes):
    ann = gateway.using(gateway.issuer.token("ann", ["staff"]))
    bob = gateway.using(gateway.issuer.token("bob", ["staff"]))
    ann.chat("Hi", session="hers")
    ann.api("PUT", "/api/sessions/hers/files/a.txt", "hers")
    before = ann.api("GET", "/api/sessions/hers"), ann.api("GET", "/api/sessions/hers/files")
    hers = {"{session_id}": "hers", "{conversation_id}": "hers", "{user}": "ann", "{path}": "a.txt"}
    statuses = set()

    for method, path in routes:
        if re.search("{(session_id|conversation_id|user)}", path):
            url = re.sub(r"{\w+}", lambda found: hers.get(found[0], "calculator"), path)
            query = {"key": "identity", "user": "ann"} if "{session_id}" in path else None
            statuses.add(bob.http.request(method, url, params=query, json={}).status_code)

    assert statuses == {403, 404}
    assert (ann.api("GET", "/api/sessions/hers"), ann.api("GET", "/api/sessions/hers/files")) == before
