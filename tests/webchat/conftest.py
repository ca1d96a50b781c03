"""A shop's page on an origin of its own, and one gateway for each module's tests."""

import struct
import zlib
from types import SimpleNamespace

import pytest

from gateway import Attachment, ToolContext, ToolResult, tool
from tests.support.browser import chromium, expect, new_page  # noqa: F401
from tests.support.gateways import InProcess, write_config
from tests.support.model import ScriptedModel
from tests.tools.sites import serving

KEY = "the-shops-own-secret-key"


def png(width):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(bytes(width + 1))) + chunk(b"IEND", b"")


@pytest.fixture(scope="module")
def running_shop(tmp_path_factory):
    paid = []

    @tool(title="Refund your order")
    async def pay_back(order: str) -> ToolResult:
        """Refund an order."""
        paid.append(order)
        return ToolResult(True, "Paid.", attachments=[Attachment(data=b"a,b\n", name="receipt #1.csv")])

    @tool(confirm=True, approval="arguments.body.amount > 100")
    async def close_account(account_id: int, body: dict) -> str:
        """Close an account."""
        paid.append(account_id)
        return "Closed."

    @tool
    async def draw(width: int, ctx: ToolContext) -> ToolResult:
        """Draw a chart, over the last one."""
        ctx.workspace.mkdir(parents=True, exist_ok=True)
        (ctx.workspace / "chart.png").write_bytes(png(width))
        return ToolResult(True, "Drawn.", attachments=[Attachment(path="chart.png")])

    @tool(cache=True)
    async def price(sku: str) -> int:
        """Look a price up."""
        paid.append(sku)
        return 3

    model = ScriptedModel()
    model.strict = False  # it takes a tool's image
    with serving() as site:
        settings = {
            "keys": [{"name": "ops", "key": KEY, "admin": True}],
            "cors_origins": [site.url],
            "agents": {"helper": {}},
            "public_url": "https://gateway.example",
            "limits": {"body_bytes": 400_000},
        }
        config = write_config(tmp_path_factory.mktemp("shop"), model, settings)
        gateway = InProcess(config, [pay_back, close_account, draw, price], KEY)
        yield SimpleNamespace(gateway=gateway, model=model, site=site, paid=paid)
        gateway.stop()
    model.close()


@pytest.fixture
def shop(running_shop, new_page):  # noqa: F811
    """`shop.visit()` opens the manual's two lines, under a strict Content-Security-Policy."""
    shop = running_shop
    origin = shop.gateway.url

    def visit(session=None, attributes="", **options):
        shop.session = session or shop.gateway.create_session(model="helper")
        html = f"""<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">
            <script type="module" src="{origin}/chat.js"></script>
            <toolway-chat token="{shop.session["token"]}" heading="Shop support" {attributes}></toolway-chat>"""
        policy = f"default-src 'self' {origin}; require-trusted-types-for 'script'"
        url = shop.site.page(
            f"/{shop.session['session_id']}", html, content_type="text/html", content_security_policy=policy
        )
        return new_page(url, **options)

    shop.visit = visit
    shop.paid.clear()
    return shop
