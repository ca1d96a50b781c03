"""The scripted model and tools. Both loops are measured here, from outside, in the same way."""

import asyncio
import json
import time
from collections import Counter, defaultdict

from aiohttp import web

_CLOSING = {"role": "assistant", "content": "Goodbye."}


class Conversation:
    def __init__(self, messages):
        if messages[-1]["role"] == "user":  # a farewell that was never answered
            messages = messages[:-1]
        if messages[-1]["role"] == "tool":
            messages = [*messages, _CLOSING]
        self.questions = [each["content"] for each in messages if each["role"] == "user"]
        self.replies = [each for each in messages if each["role"] == "assistant"]
        self.results = defaultdict(list)
        """By call: each recorded result, with the number of the step that had it."""
        step = 0
        for message in messages:
            if message["role"] == "assistant":
                step += 1
                calls = list(message.get("tool_calls") or ())
            elif message["role"] == "tool":
                function = calls.pop(0)["function"]
                self.results[_key(function["name"], json.loads(function["arguments"]))].append(
                    (step, message["content"])
                )
        self.step = 0
        self.writes = []
        self.read = None
        """The read that the model is waiting for: its tool, its arguments, and since when."""

    def result_of(self, name, arguments):
        """The next that was recorded, or else the last. A call that the recording lacks finds nothing."""
        recorded = self.results.get(_key(name, arguments)) or [(0, "{}")]
        return next((text for step, text in recorded if step >= self.step), recorded[-1][1])


class Stage:
    def __init__(self, domain, model_seconds, tool_seconds):
        self.domain = domain
        self.conversations = {f"c{index}": Conversation(each) for index, each in enumerate(domain.conversations)}
        self.counts = Counter()
        self._model_seconds = model_seconds
        self._tool_seconds = tool_seconds

    async def start(self):
        """Returns the model's URL. A request's `model` names its conversation."""
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._answer)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self):
        await self._runner.cleanup()

    async def run_tool(self, who, name, arguments):
        """A read sees the data as it begins, and a write changes it as it ends: the worst case for a cache."""
        conversation = self.conversations[who]
        text = conversation.result_of(name, arguments)
        if name in self.domain.reads:
            self.counts["calls"] += 1
            value = json.loads(text) if text.startswith(("{", "[")) else text
            text = json.dumps({"of": who, "version": self._version(conversation, name, arguments), "value": value})
        await asyncio.sleep(self._tool_seconds)
        if name in self.domain.writes:
            conversation.writes.append(arguments)
        return text

    def _version(self, conversation, name, arguments):
        """How many writes have changed what this read gives."""
        tool, argument = self.domain.record
        if name == tool:
            return sum(write.get(argument) == arguments[argument] for write in conversation.writes)
        return len(conversation.writes)

    async def _answer(self, request):
        arrived = time.monotonic()
        body = await request.json()
        conversation = self.conversations[body["model"]]
        if conversation.read:
            self._check_read(body, conversation, arrived)
        message = dict(conversation.replies[conversation.step])
        conversation.step += 1
        await asyncio.sleep(self._model_seconds)
        for call in message.get("tool_calls") or ():
            function = call["function"]
            message["tool_calls"] = [{"id": f"call_{conversation.step}", "type": "function", "function": function}]
            if function["name"] in self.domain.reads:
                conversation.read = (function["name"], json.loads(function["arguments"]), time.monotonic())
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if message.get("tool_calls") else "stop",
        }
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return web.json_response(head | {"choices": [choice]})

    def _check_read(self, body, conversation, arrived):
        name, arguments, since = conversation.read
        conversation.read = None
        result, _ = json.JSONDecoder().raw_decode(body["messages"][-1]["content"])  # a notice may follow it
        self.counts["reads"] += 1
        self.counts["waited"] += arrived - since
        self.counts["stale"] += (result["of"], result["version"]) != (
            body["model"],
            self._version(conversation, name, arguments),
        )


def _key(name, arguments):
    return name, json.dumps(arguments, sort_keys=True)
