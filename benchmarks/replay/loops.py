"""The two loops. Each takes every conversation through its turns, and returns what the stage counted."""

import asyncio
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx

from benchmarks.replay.stage import Stage
from gateway import Tool, ToolResult
from tests.support.gateways import InProcess, write_config

_MOST_STEPS = 100


class StagedTool(Tool):
    def __init__(self, function, stage):
        self.name = function["name"]
        self.description = function["description"]
        self.parameters = function["parameters"]
        self.side_effects = self.name in stage.domain.writes
        self._stage = stage

    async def run(self, arguments, ctx):
        return ToolResult(data=await self._stage.run_tool(ctx.user, self.name, dict(arguments)))


async def toolway(stage, url, options):
    domain = stage.domain
    tools = {name: {"cache": True, "prefetch": options.prefetch} for name in domain.reads}
    for name, tags in domain.tags().items() if options.tags else ():
        tools[name] = tools.get(name, {}) | tags
    settings = {"tools": tools, "upstream": {"context_tokens": 1_000_000}}
    allowed = [each["name"] for each in domain.tools]

    async def converse(who, conversation):
        for question in conversation.questions:
            messages = [{"role": "system", "content": domain.system}, {"role": "user", "content": question}]
            asked = {"mode": "auto", "session_id": who, "tools": allowed, "max_steps": _MOST_STEPS}
            body = {"model": who, "user": who, "messages": messages, "gateway": asked}
            reply = await client.post("/v1/chat/completions", json=body)
            assert reply.is_success, reply.text
            stage.counts["cached"] += sum(
                each["metadata"]["cached"] for each in reply.json()["gateway"]["tool_results"]
            )

    with tempfile.TemporaryDirectory() as folder:
        config = write_config(Path(folder), SimpleNamespace(url=url, api="chat"), settings)
        gateway = InProcess(config, [StagedTool(each, stage) for each in domain.tools], None)
        try:
            async with httpx.AsyncClient(base_url=gateway.url, timeout=600, trust_env=False) as client:
                await _each(stage, converse, options.at_once)
        finally:
            gateway.stop()


async def agents_sdk(stage, url, options):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)

    def as_tool(who, function):
        async def run(_, text):
            return await stage.run_tool(who, function["name"], json.loads(text))

        described = function["name"], function["description"], function["parameters"]
        return agents.FunctionTool(*described, run, strict_json_schema=False)

    async def converse(who, conversation):
        tools = [as_tool(who, each) for each in stage.domain.tools]
        model = agents.OpenAIChatCompletionsModel(who, client)
        agent = agents.Agent("agent", instructions=stage.domain.system, tools=tools, model=model)
        items = []
        for question in conversation.questions:
            result = await agents.Runner.run(
                agent, [*items, {"role": "user", "content": question}], max_turns=_MOST_STEPS
            )
            items = result.to_input_list()

    async with client:
        await _each(stage, converse, options.at_once)


async def _each(stage, converse, at_once):
    waiting = iter(stage.conversations.items())

    async def work():
        for who, conversation in waiting:
            await converse(who, conversation)
            assert conversation.step == len(conversation.replies), f"{who} ended before its script did"

    await asyncio.gather(*(work() for _ in range(at_once)))


def measure(loop, domain, options):
    async def run():
        stage = Stage(domain, options.model_ms / 1000, options.tool_ms / 1000)
        url = await stage.start()
        try:
            await loop(stage, url, options)
        finally:
            await stage.close()
        return stage.counts

    return asyncio.run(run())
