"""Gateways on the samples in tests/fixtures/format-2, which `record.py` there describes.

A sample is loaded as if it had been made a minute ago, so nothing in it has expired, and its webhook is due.
That takes knowledge of format 2, which never changes, and none of today's code.
"""

import gzip
import hashlib
import io
import json
import re
import shutil
import sqlite3
import tarfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gateway import ToolContext, tool
from tests.support import needs
from tests.support.model import say

SAMPLES = needs.ROOT / "tests/fixtures/format-2"

_DAY = 86400
_SLOT_SECONDS = 10
_REDIS_WRITERS = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET", "zset": "ZADD"}


class Sample:
    """`facts` has the ids and secrets that its clients were given, and `done` the side effects since it was loaded."""

    def __init__(self, name, folder, receiver):
        self.facts = json.loads((SAMPLES / f"{name}.json").read_text())
        self.done = []
        self.receiver = receiver
        self._name = name
        self._folder = folder
        self._shift = (time.time() - 60 - self.facts["recorded_at"]) // _SLOT_SECONDS * _SLOT_SECONDS

    def backup(self):
        """The file, with only the times in its sessions changed."""
        packed = io.BytesIO()
        with (
            tarfile.open(SAMPLES / f"{self._name}.tar.gz") as source,
            tarfile.open(fileobj=packed, mode="w:gz", compresslevel=0) as target,
        ):
            for entry in source:
                content = source.extractfile(entry)
                if entry.name == "data/sessions.db":
                    content = io.BytesIO(self._shifted_database(content.read()))
                    entry.size = len(content.getvalue())
                target.addfile(entry, content)
        return packed.getvalue()

    def unpack(self):
        """Put its files where the gateway that made them had them."""
        with tarfile.open(fileobj=io.BytesIO(self.backup())) as tar:
            tar.extractall(self._folder, filter="data")
        shutil.move(self._folder / "workspaces", self._folder / "data")
        shutil.move(self._folder / "data", self._folder / ".toolway")

    def fill(self, client):
        for line in gzip.decompress((SAMPLES / "redis.jsonl.gz").read_bytes()).splitlines():
            name, kind, milliseconds, content = json.loads(line)
            name = self._shifted(name)
            content = [self._shifted(part) for part in content]
            if name.startswith("toolway:group:"):
                content[::2] = [str(float(expiry) + self._shift * 1000) for expiry in content[::2]]
            elif name == "toolway:{index}:due":
                content[::2] = [str(float(expiry) + self._shift) for expiry in content[::2]]
            elif name.startswith("toolway:session:"):
                place = content.index("last_active") + 1
                content[place] = str(float(content[place]) + self._shift)
            elif name == "toolway:note:jobs:1:cursor":
                content = [self._shifted_slot(content[0])]
            client.execute_command(_REDIS_WRITERS[kind], *(part.encode("latin-1") for part in [name, *content]))
            if milliseconds > 0:
                client.pexpire(name.encode("latin-1"), milliseconds)

    def _shifted_database(self, content):
        path = self._folder / "shifted.db"
        path.write_bytes(content)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE sessions SET last_active = last_active + ?", [self._shift])
            notes = db.execute("SELECT * FROM notes").fetchall()
            db.execute("DELETE FROM notes")
            for name, group, expiry, value in notes:
                text = self._shifted(value.decode("latin-1"))
                if name == "jobs:1:cursor":
                    text = self._shifted_slot(text)
                row = (
                    self._shifted(name),
                    group and self._shifted(group),
                    expiry + self._shift,
                    text.encode("latin-1"),
                )
                db.execute("INSERT INTO notes VALUES (?, ?, ?, ?)", row)
        content = path.read_bytes()
        path.unlink()
        return content

    def _shifted(self, text):
        """Deadlines, the days and months that name budgets, the slots of jobs, and the port of the webhook."""
        text = re.sub(r'("(?:expires_at|due|until)":)([\d.]+)', lambda m: f"{m[1]}{float(m[2]) + self._shift}", text)
        text = re.sub(r"(jobs:1:)(\d+)", lambda m: m[1] + self._shifted_slot(m[2]), text)
        then = self.facts["recorded_at"]
        replacements = {_digest(self.facts["webhook"]): _digest(self.receiver.url)}
        for counter in ("tokens", "usd:1"):
            replacements[f"{counter}:{then // _DAY:.0f}:"] = f"{counter}:{time.time() // _DAY:.0f}:"
        replacements[time.strftime("usd:1:%Y-%m:", time.gmtime(then))] = time.strftime("usd:1:%Y-%m:", time.gmtime())
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text

    def _shifted_slot(self, number):
        return str(int(number) + int(self._shift) // _SLOT_SECONDS)

    def tools(self):
        @tool
        async def pay(amount: int) -> str:
            """Pay."""
            self.done.append(f"paid {amount}")
            return self.done[-1]

        @tool
        async def refund(amount: int) -> str:
            """Refund."""
            self.done.append(f"refunded {amount}")
            return self.done[-1]

        @tool
        async def ship() -> str:
            """Ship."""
            self.done.append("shipped")
            return self.done[-1]

        @tool(side_effects=False, untrusted=True)
        async def read_mail() -> str:
            """Read the mail."""
            return "Nothing new."

        @tool(side_effects=False)
        async def backwards(ctx: ToolContext) -> str:
            """The user's credential, in a form that is not masked."""
            return (await ctx.credential("shop"))[::-1]

        return pay, refund, ship, read_mail, backwards


def _digest(url):
    return hashlib.sha256(url.encode()).hexdigest()[:32]


class _Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.events.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    return request.param


@pytest.fixture
def sample(store, tmp_path):
    with HTTPServer(("127.0.0.1", 0), _Receiver) as receiver:
        receiver.events = []
        receiver.url = f"http://127.0.0.1:{receiver.server_port}/"
        threading.Thread(target=receiver.serve_forever, args=(0.005,), daemon=True).start()
        yield Sample(store, tmp_path, receiver)
        receiver.shutdown()


@pytest.fixture
def provider(new_model):
    """Of the response that was relayed."""
    started = new_model(api="responses")
    started.checks_other_apis = False
    return started


@pytest.fixture
def night(new_model):
    """Of the background response that was interrupted, which goes on as soon as a gateway starts."""
    started = new_model()
    started.always(say("It may have been shipped."))
    return started


@pytest.fixture
def settings(sample, model, provider, night):
    """Those of the gateway that made the sample, in today's words."""

    def upstream(name, scripted, model_name):
        names = {"models": [model_name], "default_model": model_name}
        prices = {"*": {"input": 1000, "output": 2000}}  # so each call costs two cents
        return {"name": name, "base_url": scripted.url, "apis": [scripted.api], "prices": prices, "retries": 0} | names

    return {
        "upstreams": [
            upstream("main", model, "test-model"),
            upstream("far", provider, "far-model"),
            upstream("night", night, "night-model"),
        ],
        "keys": [{"name": "ops", "key": "sample-admin-key-of-format-2", "admin": True}],
        "agents": {"brief": {"tools": [], "context": {"max_tokens": 1500}}, "night": {"model": "night-model"}},
        "tools": {"refund": {"approval": True}, "pay": {"after_untrusted": "deny"}},
        "webhooks": [{"url": sample.receiver.url, "secret": "sample-webhook-secret"}],
        "ledger": {"days": 36500},
        "rag": {"enabled": False},
    }


@pytest.fixture
def upgrade(store, sample, settings, serve, request):
    """`upgrade(**toolway_yaml)` starts today's gateway on the sample. A second call is a restart."""
    sample.unpack()
    if store == "redis":
        settings["redis_url"] = request.getfixturevalue("redis_url")
        sample.fill(request.getfixturevalue("shared_redis").client)
    return lambda **more: serve(*sample.tools(), **settings | more)


@pytest.fixture
def upgraded(upgrade):
    return upgrade()
