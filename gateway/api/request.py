"""What a route is given."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar

import msgspec
from litestar import Request
from litestar.exceptions import InternalServerException

from gateway.access import Caller, Grant
from gateway.api.front import ACTIVITY
from gateway.errors import BadRequestError, TooLargeError
from gateway.protocol.decoding import check_body, decode
from gateway.protocol.request import GatewayOptions
from gateway.services import Services
from gateway.telemetry import RequestActivity

T = TypeVar("T")


class ApiRequest(Request[Any, Caller, Any]):
    @property
    def services(self) -> Services:
        services: Services = self.app.state["services"]
        return services

    @property
    def activity(self) -> RequestActivity:
        return self.scope[ACTIVITY]  # type: ignore[literal-required, no-any-return]

    @property
    def plain_headers(self) -> Mapping[str, str]:
        """Names are in lower case, and values are read as UTF-8."""
        return self.activity.headers

    @property
    def caller(self) -> Caller:
        return self.auth

    async def grant(self, options: GatewayOptions | None = None) -> Grant:
        """What this request may do, by its key and its headers."""
        return await self.services.access.grant(
            self.caller, (options or GatewayOptions()).fill_from(self.plain_headers)
        )

    async def chunks(self, *, upload: bool = False) -> AsyncGenerator[bytes]:
        """The body as it arrives. One that says it is past the limit is refused unread."""
        name = "upload_bytes" if upload else "body_bytes"
        limit, size = getattr(self.services.config.limits, name), 0
        if (announced := self.plain_headers.get("content-length", "")).isdecimal() and int(announced) > limit:
            raise _too_large(limit, name)
        try:
            async for chunk in self.stream():
                if (size := size + len(chunk)) > limit:
                    raise _too_large(limit, name)
                if chunk:
                    yield chunk
        except InternalServerException:
            raise BadRequestError("The client left before it had sent the whole body.") from None

    async def read(self, *, upload: bool = False) -> bytes:
        return b"".join([chunk async for chunk in self.chunks(upload=upload)])

    async def read_json(self, *, upload: bool = False) -> bytes:
        """The body's bytes, once they are safe to decode. An empty body is an empty object."""
        body = (await self.read(upload=upload)).removeprefix(b"\xef\xbb\xbf") or b"{}"
        check_body(body, self.services.config.limits.json_depth)
        return body

    async def parse(self, kind: type[T], *, upload: bool = False) -> T:
        """A route that calls this says `body=KIND` in its decorator, for the specification."""
        return decode(await self.read_json(upload=upload), msgspec.json.Decoder(kind))


async def authenticate(request: Any, _: object) -> None:
    """The guard of every route that is not open."""
    caller = request.scope["auth"] = await request.services.access.authenticate(request.plain_headers)
    request.activity.key = caller.key.name


async def admin_only(request: Any, _: object) -> None:
    request.caller.require_admin()


def _too_large(limit: int, name: str) -> TooLargeError:
    return TooLargeError(f"The body is larger than {limit} bytes (limits.{name}).")
