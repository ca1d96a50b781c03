"""Reading a JSON-RPC message, and knowing who sent it."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from mcp import types
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, InboundLadderRejection
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from gateway.api.failures import as_gateway_error
from gateway.api.services import Services
from gateway.errors import ScopedError
from gateway.identity import Policy
from gateway.store import Change
from gateway.store.users import caller_home, commit_for

Json = dict[str, Any]
Send = Callable[[Json], Awaitable[None]]

_APPS = "io.modelcontextprotocol/ui"
_ABILITIES = ("form", "url", "apps")


class ProtocolError(ScopedError):
    """Answers a request with a JSON-RPC error. `status` is for HTTP."""

    def __init__(self, code: int, message: str, data: Any = None, *, status: int = 200) -> None:
        super().__init__(message)
        self.status = status
        self.error: Json = {"code": code, "message": message}
        if data is not None:
            self.error["data"] = data

    @classmethod
    def of(cls, rejection: InboundLadderRejection) -> "ProtocolError":
        return cls(rejection.code, rejection.message, rejection.data, status=ERROR_CODE_HTTP_STATUS[rejection.code])

    @classmethod
    def internal(cls, error: Exception) -> "ProtocolError":
        return cls(types.INTERNAL_ERROR, as_gateway_error(error).message)

    def reply(self, request_id: int | str | None) -> Json:
        return {"jsonrpc": "2.0", "id": request_id, "error": self.error}


class WithdrawnError(ScopedError):
    """The client has cancelled the request, and wants no answer."""


class Message(msgspec.Struct):
    """A request; with no id, a notification; with no method, the answer to a request of ours."""

    jsonrpc: Literal["2.0"]
    id: int | str | None = None
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: Json | None = None


_MESSAGE = msgspec.json.Decoder(Message)


def read_message(body: bytes) -> Message:
    try:
        message = _MESSAGE.decode(body)
    except msgspec.ValidationError as error:
        raise ProtocolError(types.INVALID_REQUEST, f"This is not one JSON-RPC message: {error}", status=400) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(types.PARSE_ERROR, f"Parse error: {error}", status=400) from None
    if message.method is None and message.result is None and message.error is None:
        raise ProtocolError(types.INVALID_REQUEST, "The message has no method, result or error.", status=400)
    return message


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


@dataclass(slots=True)
class Client:
    version: str
    abilities: tuple[str, ...] = ()
    """Whether it can show a `form`, a `url` and `apps`."""
    session: str = ""
    """Tells a caller's clients apart in the older protocol. It holds the abilities, so a handshake stores nothing."""

    @classmethod
    def declaring(cls, version: str, capabilities: Any) -> "Client":
        abilities: list[str] = []
        elicitation = _part(capabilities, "elicitation")
        if elicitation is not None:
            abilities = [mode for mode in ("form", "url") if mode in elicitation] or ["form"]
        if _part(_part(capabilities, "extensions"), _APPS) is not None:
            abilities.append("apps")
        return cls(version, tuple(abilities))

    @classmethod
    def of_session(cls, version: str, session: str) -> "Client":
        return cls(version, tuple(each for each in session.split(".") if each in _ABILITIES), session)

    def begin_session(self) -> None:
        self.session = ".".join([secrets.token_hex(16), *self.abilities])

    @property
    def is_modern(self) -> bool:
        return self.version in MODERN_PROTOCOL_VERSIONS


@dataclass(slots=True, kw_only=True)
class McpRequest:
    """A message, with all that answering it takes."""

    services: Services
    policy: Policy
    client: Client
    id: int | str | None
    method: str
    params: Json
    send: Send | None
    """Sends the client a message ahead of the answer. None where it takes only the answer."""
    headers: Mapping[str, str] | None = None
    """None on stdio."""
    output_format: str | None = None
    by_search: bool = False

    @property
    def home(self) -> str:
        """The owner of all that the store holds for this caller's clients. Each such record expires."""
        return caller_home(self.policy.owner)

    async def commit(self, change: Change) -> bool:
        return await commit_for(self.policy.person, self.services.store, change)

    def record_name(self, kind: str, subject: Any = None) -> str:
        """Of a record that is this client's alone."""
        session = self.policy.session
        private = msgspec.json.encode([self.client.session, session and session.record.uid, subject])
        return f"{kind}:{hashlib.sha256(private).hexdigest()[:32]}"


def _part(value: Any, name: str) -> Json | None:
    part = value.get(name) if isinstance(value, dict) else None
    return part if isinstance(part, dict) else None
