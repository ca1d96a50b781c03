"""How many tokens a model takes: by the upstream's settings, by its provider, or by the table of models."""

import asyncio
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from gateway.errors import GatewayError
from gateway.upstream.listing import LISTING_SECONDS, Model
from gateway.upstream.providers import MOST_MODELS, OLLAMA_TAG

if TYPE_CHECKING:
    from gateway.upstream.client import Upstream


class ContextWindow(NamedTuple):
    tokens: int
    set_by: str | None = None
    """Where to change it, if a longer prompt is ours to refuse. Most providers refuse one themselves."""


_UNKNOWN = ContextWindow(128_000)
_SMALLEST_OF_OLLAMA = 4096
_IN_A_LISTING = ("max_input_tokens", "max_model_len", "max_context_length", "context_window", "context_length")
"""As Anthropic, vLLM, Mistral, Groq and OpenRouter call it."""
_OLLAMA_PORT = 11434
_NUM_CTX = re.compile(r"^num_ctx +(\d{1,9})", re.MULTILINE)
_LOADING_SECONDS = 120
_KEPT_SECONDS = 600
_KEPT_AFTER_A_FAILURE = 60


class Windows:
    """Those of one upstream."""

    def __init__(self, upstream: "Upstream") -> None:
        tokens = upstream.settings.context_tokens
        self.largest = tokens or _UNKNOWN.tokens
        """Of those that have been asked for so far."""
        self._upstream = upstream
        self._configured = ContextWindow(tokens, "context_tokens") if tokens else None
        self._known: dict[str, ContextWindow] = {}
        self._listed: dict[str, Model] = {}
        self._good_until = 0.0
        self._asking = asyncio.Lock()

    def as_known(self, model: str) -> ContextWindow:
        return self._configured or self._known.get(model, _UNKNOWN)

    async def of(self, model: str) -> ContextWindow:
        if self._configured:
            return self._configured
        is_fresh = time.monotonic() < self._good_until
        if model in self._known and (is_fresh or self._asking.locked()):
            return self._known[model]
        async with self._asking:
            if time.monotonic() >= self._good_until or len(self._known) > MOST_MODELS:
                await self._list()
            if model not in self._known:
                self._known[model] = await self._find(model)
                self.largest = max(self.largest, self._known[model].tokens)
            return self._known[model]

    async def _list(self) -> None:
        """While the provider is away, what it said before still holds."""
        try:
            self._listed = {model["id"]: model for model in await self._upstream.models()}
        except GatewayError:
            self._good_until = time.monotonic() + _KEPT_AFTER_A_FAILURE
        else:
            self._good_until = time.monotonic() + _KEPT_SECONDS
        self._known = {}

    async def _find(self, model: str) -> ContextWindow:
        listed = self._listed.get(model) or self._listed.get(f"{model}:latest") or {}
        if tokens := _tokens_in(listed, *_IN_A_LISTING) or _tokens_in(listed.get("meta"), "n_ctx"):  # llama.cpp's
            return ContextWindow(tokens)
        if listed.get("owned_by") == "library" or self._upstream.base.port == _OLLAMA_PORT or OLLAMA_TAG.search(model):
            with suppress(GatewayError, msgspec.DecodeError):
                return ContextWindow(await self._of_ollama(model), "OLLAMA_CONTEXT_LENGTH")
        tokens = await self._upstream.prices.window_of(model)
        return ContextWindow(tokens) if tokens else _UNKNOWN

    async def _of_ollama(self, model: str) -> int:
        """Ollama gives a model far less than it was trained for, and cuts a longer prompt in silence."""
        if tokens := await self._as_loaded(model):
            return tokens
        with suppress(GatewayError, msgspec.DecodeError):
            shown = await self._ask_ollama("show", model)
            if own := _NUM_CTX.search(str(shown.get("parameters"))):
                return int(own[1])
            facts = shown.get("model_info")
            if shown.get("remote_host") and isinstance(facts, dict):  # in its cloud, a model has its whole window
                return _tokens_in(facts, f"{facts.get('general.architecture')}.context_length") or _UNKNOWN.tokens
            await self._ask_ollama("generate", model, _LOADING_SECONDS)  # with no prompt, this only loads it
        return await self._as_loaded(model) or _SMALLEST_OF_OLLAMA

    async def _as_loaded(self, model: str) -> int | None:
        loaded = (await self._ask_ollama("ps")).get("models")
        for each in loaded if isinstance(loaded, list) else ():
            if isinstance(each, dict) and each.get("name") in (model, f"{model}:latest"):
                return _tokens_in(each, "context_length")
        return None

    async def _ask_ollama(self, route: str, model: str = "", seconds: float = LISTING_SECONDS) -> dict[str, Any]:
        upstream = self._upstream
        body = msgspec.json.encode({"model": model}) if model else b""
        request = upstream.request_for_path("POST" if model else "GET", "", "", {}, body)
        request = msgspec.structs.replace(request, url=upstream.base.parent / "api" / route)
        with await upstream.send(request, time.monotonic() + seconds) as response:
            return msgspec.json.decode(await response.read(), type=dict[str, Any])


def _tokens_in(fields: Any, *names: str) -> int | None:
    given = [fields.get(name) for name in names] if isinstance(fields, dict) else []
    return next((each for each in given if isinstance(each, int) and each > 0), None)
