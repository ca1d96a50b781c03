"""An MCP server that wants OAuth, and its authorization server. Both are the SDK's own, each on a port of its own."""

import secrets
import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.routes import create_auth_routes
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.routing import Route

from tests.support.background import eventually

LOGIN = '<form method="post"><label>Account <input name="account"></label><button>Allow</button></form>'


class Tracker:
    """The provider behind the authorization server's routes, and the MCP server's verifier and handlers."""

    def __init__(self):
        self.clients, self.logins, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}
        self.refreshes = []
        self.calls = []
        self.wants_scope = None
        self.names_issuer = None
        self.url = self.issuer = None

    def expire_access_tokens(self):
        self.access.clear()

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        self.logins[login := secrets.token_hex(8)] = (client, params)
        return f"{self.issuer}/login/{login}"

    async def login(self, request):
        if request.method == "GET":
            return HTMLResponse(LOGIN)
        client, params = self.logins.pop(request.path_params["login"])
        account = (await request.form())["account"]
        answer = {"error": "access_denied"}
        if account:
            answer = {"code": secrets.token_hex(16)}
            given = params.model_dump(exclude={"state"}) | {"scopes": params.scopes or []}
            self.codes[answer["code"]] = AuthorizationCode(
                **answer, **given, client_id=client.client_id, expires_at=time.time() + 60, subject=account
            )
        return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), state=params.state, **answer), 303)

    async def load_authorization_code(self, client, code):
        return self.codes.get(code)

    async def exchange_authorization_code(self, client, code):
        return self._tokens(self.codes.pop(code.code))

    async def load_refresh_token(self, client, token):
        self.refreshes.append(token)
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        """Each works once."""
        return self._tokens(self.refresh.pop(token.token))

    def _tokens(self, grant):
        fields = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        access, refresh = f"access-{secrets.token_hex(16)}", f"refresh-{secrets.token_hex(16)}"
        self.access[access] = AccessToken(token=access, **fields)
        self.refresh[refresh] = RefreshToken(token=refresh, **fields)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=" ".join(grant.scopes))

    async def load_access_token(self, token):
        return self.access.get(token)

    verify_token = load_access_token

    async def revoke_token(self, token):
        for issued in (self.access, self.refresh):
            for name in [name for name, each in issued.items() if each.subject == token.subject]:
                del issued[name]

    async def list_tools(self, ctx, params):
        names = ["whoami", f"diary_of_{get_access_token().subject}"]
        return types.ListToolsResult(tools=[types.Tool(name=name, input_schema={"type": "object"}) for name in names])

    async def call_tool(self, ctx, params):
        token = get_access_token()
        self.calls.append(token.subject)
        return types.CallToolResult(content=[], structured_content={"account": token.subject, "token": token.token})

    def authorization_app(self, settings):
        registration = ClientRegistrationOptions(enabled=True, valid_scopes=["read", "write"], default_scopes=["read"])
        routes = create_auth_routes(self, settings.issuer_url, None, registration, RevocationOptions(enabled=True))
        return Starlette(routes=[*routes, Route("/login/{login}", self.login, methods=["GET", "POST"])])

    def mcp_app(self, settings):
        server = Server("tracker", on_list_tools=self.list_tools, on_call_tool=self.call_tool)
        app = server.streamable_http_app(auth=settings, token_verifier=self)

        async def gate(scope, receive, send):
            headers = {name.decode(): value.decode() for name, value in scope.get("headers", [])}
            token = self.access.get(headers.get("authorization", "").removeprefix("Bearer "))
            if headers.get("mcp-method") == "tools/call" and token and self.wants_scope not in (None, *token.scopes):
                challenge = f'Bearer error="insufficient_scope", scope="{self.wants_scope}"'.encode()
                await send(
                    {"type": "http.response.start", "status": 403, "headers": [(b"www-authenticate", challenge)]}
                )
                return await send({"type": "http.response.body"})
            if self.names_issuer and scope.get("path", "").startswith("/.well-known/"):
                metadata = {"resource": self.url, "authorization_servers": [self.names_issuer]}
                return await JSONResponse(metadata)(scope, receive, send)
            return await app(scope, receive, send)

        return gate


@contextmanager
def _running(app, listener):
    web = uvicorn.Server(uvicorn.Config(app, interface="asgi3", log_config=None, timeout_graceful_shutdown=1))
    thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
    thread.start()
    eventually(lambda: web.started)
    try:
        yield
    finally:
        web.should_exit = True
        thread.join()


@contextmanager
def serving_tracker():
    tracker = Tracker()
    with ExitStack() as stack:
        mcp, login = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        tracker.url = f"http://127.0.0.1:{mcp.getsockname()[1]}/mcp"
        tracker.issuer = f"http://127.0.0.1:{login.getsockname()[1]}"
        settings = AuthSettings(
            issuer_url=tracker.issuer,
            resource_server_url=tracker.url,
            required_scopes=["read"],
            validate_token_resource=True,
        )
        stack.enter_context(_running(tracker.authorization_app(settings), login))
        stack.enter_context(_running(tracker.mcp_app(settings), mcp))
        yield tracker
