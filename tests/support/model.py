"""A scripted upstream on a real socket. Tell it what it `will` do, and read its `requests` afterwards.

    model.will(say("Let me look.") + call("stock", sku="A1"), say("There are 3."))

It answers whole or streamed, in the API that it is asked in, and refuses an illegal request as a provider would.
"""

import asyncio
import itertools
import json
import socket
import threading
from collections import deque
from dataclasses import dataclass, field, replace

from aiohttp import web

from tests.support import messages_api, responses_api
from tests.support.background import BackgroundLoop
from tests.support.transcripts import fault_in

USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
OTHER_APIS = {"responses": responses_api, "messages": messages_api}


@dataclass(frozen=True)
class Answer:
    """A well-formed reply. Add two to have one step that does both."""

    text: str | None = None
    calls: tuple = ()
    finish_reason: str | None = None
    usage: dict | None = field(default_factory=lambda: dict(USAGE))
    fields: dict = field(default_factory=dict)
    """Other fields of the message, such as `reasoning_content`."""
    until: threading.Event | None = None
    """Wait for this: a whole reply before it is sent, and a stream after its first word."""

    def __add__(self, other):
        text = (self.text or "") + (other.text or "") or None
        return replace(self, text=text, calls=self.calls + other.calls, fields=self.fields | other.fields)

    def but(self, **changes):
        return replace(self, **changes)


@dataclass(frozen=True)
class Raw:
    """Exactly these bytes. A piece may also be an Event to wait for, or `CUT` to drop the connection."""

    pieces: tuple
    status: int = 200
    headers: dict = field(default_factory=dict)


CUT = object()


def say(text, **fields):
    return Answer(text=text, fields=fields)


def call(name, arguments=None, /, **named):
    """`arguments` may be the exact text to send."""
    return Answer(calls=((name, arguments if isinstance(arguments, str) else json.dumps(arguments or named)),))


def fail(status, message="It failed.", *, code=None, headers=None):
    return whole({"error": {"message": message, "type": "api_error", "param": None, "code": code}}, status, headers)


def whole(body, status=200, headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Raw((data,), status, {"content-type": "application/json"} | (headers or {}))


def stream(*pieces, headers=None):
    """A dict is sent as an event, and anything else as in `Raw`. End with `DONE`, or leave it out."""
    framed = (event(piece) if isinstance(piece, dict) else piece for piece in pieces)
    return Raw(tuple(framed), 200, {"content-type": "text/event-stream"} | (headers or {}))


def chunk(delta=None, finish_reason=None, **more):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish_reason}
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "test-model"}
    return head | {"choices": [choice]} | more


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def named_event(payload):
    """As the Responses and Messages APIs frame them."""
    return f"event: {payload['type']}\n".encode() + event(payload)


DONE = b"data: [DONE]\n\n"


class Received(dict):
    """A request's JSON body, with its `method`, `path`, `query`, `headers` and `raw` bytes as attributes.

    One that the gateway wrote in another API is put into Chat's words, and `native` is the body as it came.
    """

    abandoned = False
    """The gateway hung up before the reply was over."""

    @property
    def tool_names(self):
        """Less `read_result`, which comes with any tool that the gateway runs."""
        return [name for name in self.all_tool_names if name != "read_result"]

    @property
    def all_tool_names(self):
        return [tool["function"]["name"] for tool in self.get("tools", ())]

    @property
    def roles(self):
        return [message["role"] for message in self["messages"]]

    @property
    def texts(self):
        return [message.get("content") for message in self["messages"]]


class ScriptedModel:
    def __init__(self, ssl_context=None, api="chat"):
        self.api = api
        """The one that a gateway is told it speaks. It answers in the others too."""
        self.requests = []
        self.refusals = []
        """Of reasoning that is stale or another provider's. The gateway cannot know, so these are no faults."""
        self.faults = []
        """Illegal transcripts, and requests past the end of the script. The fixture fails the test if any is left."""
        self.models = ["test-model"]
        self.model_facts = {}
        """More fields for each of those, in its list of models."""
        self.models_per_page = None
        self.strict = True
        """False lets pass what only the strict chat templates refuse."""
        self.checks_other_apis = True
        """False takes any request of Responses or Messages, as it is. That suits one that a client wrote."""
        self._script = deque()
        self._default = None
        self._ids = itertools.count(1)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http{'s' if ssl_context else ''}://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self.seal = self.url
        """What it seals its reasoning with."""
        self._loop = BackgroundLoop()
        self._loop.run(self._start(ssl_context))

    def will(self, *replies):
        """Each is an `Answer`, a `Raw`, or a function from the `Received` request to one."""
        self._script.extend(replies)

    def always(self, reply):
        """What it does when the script has run out."""
        self._default = reply

    @property
    def last(self):
        return self.requests[-1]

    def close(self):
        if self._loop:
            self._loop.run(self._runner.cleanup())
            self._loop.close()
            self._loop = None

    async def _start(self, ssl_context):
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05, access_log=None)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, ssl_context=ssl_context, backlog=1024).start()

    async def _handle(self, request):
        if request.method == "GET" and request.path.endswith("/models"):
            return web.json_response(self._page_of_models(request.query.get("after_id")))
        raw = await request.read()
        received = Received(json.loads(raw) if raw and request.content_type == "application/json" else {})
        received.method, received.path, received.query = request.method, request.path, dict(request.query)
        received.headers, received.raw, received.native = request.headers, raw, dict(received)
        self.requests.append(received)
        try:
            return await self._send(request, self._reply_to(received))
        except (asyncio.CancelledError, ConnectionError):
            received.abandoned = True
            raise asyncio.CancelledError from None

    def _page_of_models(self, after):
        rest = self.models[self.models.index(after) + 1 :] if after else self.models
        names = rest[: self.models_per_page]
        listed = [
            {"id": name, "object": "model", "created": 1, "owned_by": "test"} | self.model_facts for name in names
        ]
        return {"object": "list", "data": listed} | ({"has_more": True, "last_id": names[-1]} if names != rest else {})

    def _reply_to(self, received):
        api = next((each for each in OTHER_APIS.values() if received.path.endswith(each.PATH)), None)
        fault = None
        if api and self.checks_other_apis and ("input" in received or "messages" in received):
            fault = api.fault_in(received.native, received.headers)
            if not fault:
                received.clear()
                received.update(api.as_chat(received.native))
                if refusal := api.refusal_of_reasoning(received.native, self.seal):
                    self.refusals.append(refusal["error"]["message"])
                    return whole(refusal, 400)
        elif received.path.endswith("/chat/completions"):
            fault = fault_in(received, templates=self.strict)
        if fault or not (self._script or self._default):
            self.faults.append(fault or f"no reply is scripted for request {len(self.requests)}")
            return fail(400, self.faults[-1])
        reply = self._script.popleft() if self._script else self._default
        reply = reply(received) if callable(reply) else reply
        if isinstance(reply, Raw):
            return reply
        if api:
            return self._in_other_api(api, reply, received)
        return self._streamed(reply, received) if received.get("stream") else self._whole(reply, received)

    def _in_other_api(self, api, answer, received):
        body = api.whole(answer, self._calls(answer), received.native, self.seal)
        if not received.get("stream"):
            return _after(answer.until, whole(body))
        events = list(api.events(body))
        pieces = list(map(named_event, events))
        if answer.until:
            pieces.insert(next((index for index, each in enumerate(events) if api.is_word(each)), 0) + 1, answer.until)
        return stream(*pieces)

    def _calls(self, answer):
        return [
            {"id": f"call_{next(self._ids)}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in answer.calls
        ]

    def _whole(self, answer, received):
        message = {"role": "assistant", "content": answer.text, "refusal": None, **answer.fields}
        if answer.calls:
            message["tool_calls"] = self._calls(answer)
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": received["model"]}
        reply = whole(body | {"choices": [choice]} | ({"usage": answer.usage} if answer.usage else {}))
        return _after(answer.until, reply)

    def _streamed(self, answer, received):
        first, *rest = [f" {word}" for word in (answer.text or "").split(" ")]
        deltas = [{"role": "assistant", "content": "", **answer.fields}, {"content": first[1:]}]
        deltas += [{"content": word} for word in rest]
        for index, each in enumerate(self._calls(answer)):
            text = each["function"]["arguments"]
            deltas.append({"tool_calls": [each | {"index": index, "function": each["function"] | {"arguments": ""}}]})
            deltas += [
                {"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in (text[:3], text[3:])
            ]
        pieces = [chunk(delta, model=received["model"]) for delta in deltas]
        pieces.append(chunk({}, _finish_reason(answer), model=received["model"]))
        if answer.usage and (received.get("stream_options") or {}).get("include_usage"):
            pieces.append(chunk(choices=[], usage=answer.usage, model=received["model"]))
        if answer.until:
            pieces.insert(2, answer.until)
        return stream(*pieces, DONE)

    async def _send(self, request, reply):
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        for piece in reply.pieces:
            if isinstance(piece, threading.Event):
                while not piece.is_set():  # noqa: ASYNC110 - it is a thread's event
                    await asyncio.sleep(0.005)
            elif piece is CUT:
                await asyncio.sleep(0.05)  # so that what came before is read before the connection is lost
                request.transport.close()
                return response
            else:
                await response.prepare(request)
                await response.write(piece)
                await asyncio.sleep(0)
        await response.prepare(request)
        return response


def _after(signal, reply):
    return replace(reply, pieces=(signal, *reply.pieces)) if signal else reply


def _finish_reason(answer):
    return answer.finish_reason or ("tool_calls" if answer.calls else "stop")
