"""One question, asked through each SDK the way its users would, with the SDK's own retries left on."""

import json
import subprocess
from dataclasses import asdict, dataclass

import openai

from tests.support.gateways import clean_environment, function, result, user
from tests.support.node import node_folder


@dataclass(kw_only=True)
class Question:
    url: str
    key: str
    mode: str
    stream: bool
    text: str
    own_tools: list[str]
    """The client answers `locate` itself, and has the gateway's REST route run any other."""


@dataclass
class Outcome:
    text: str | None = None
    error: str | None = None
    """The name of the exception's class."""
    status: int | None = None
    message: str | None = None

    @classmethod
    def of(cls, error):
        """A subclass from a wrapper, such as LangChain's, goes by the name of the SDK's class that it extends."""
        name = next(each.__name__ for each in type(error).__mro__ if each.__module__.partition(".")[0] == "openai")
        return cls(error=name, status=getattr(error, "status_code", None), message=error.message)


def _run_tool(gateway, name, arguments):
    return f"{arguments['place']} is in France" if name == "locate" else gateway.call_tool(name, arguments)["formatted"]


def ask_openai_python(question, gateway):
    client = gateway.using(question.key).openai.with_options(max_retries=openai.DEFAULT_MAX_RETRIES)
    messages = [user(question.text)]
    request = {
        "model": "test-model",
        "messages": messages,
        "tools": [function(name) for name in question.own_tools] or openai.omit,
        "extra_body": {"gateway": {"mode": question.mode}},
    }
    while True:
        if question.stream:
            with client.chat.completions.stream(**request) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return Outcome(message.content)
        messages.append(message)
        for call in message.tool_calls:
            answer = _run_tool(gateway, call.function.name, json.loads(call.function.arguments))
            messages.append(result(call.id, answer))


def ask_langchain(question, gateway):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        model="test-model",
        base_url=f"{question.url}/openai/v1",
        api_key=question.key,
        extra_body={"gateway": {"mode": question.mode}},
    )
    if question.own_tools:
        chat = chat.bind_tools([function(name) for name in question.own_tools])
    messages = [HumanMessage(question.text)]
    while True:
        first, *rest = chat.stream(messages) if question.stream else [chat.invoke(messages)]
        message = sum(rest, first)
        if not message.tool_calls:
            return Outcome(message.content)
        messages.append(message)
        for call in message.tool_calls:
            messages.append(ToolMessage(_run_tool(gateway, call["name"], call["args"]), tool_call_id=call["id"]))


PYTHON_SDKS = {"openai-python": ask_openai_python, "langchain": ask_langchain}
NODE_SDKS = ("openai-node", "vercel-openai", "vercel-compatible")


class Node:
    """One process for all questions, since loading the SDKs takes far longer than asking."""

    def __init__(self):
        self._process = subprocess.Popen(
            ["node", "clients/serve.mjs"],
            cwd=node_folder(),
            env=clean_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, sdk, question):
        print(json.dumps({"sdk": sdk, **asdict(question)}), file=self._process.stdin, flush=True)
        outcome = json.loads(self._process.stdout.readline())
        assert "crash" not in outcome, outcome["crash"]
        return Outcome(**outcome)

    def close(self):
        self._process.kill()
        self._process.communicate()
