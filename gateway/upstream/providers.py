"""What a provider's address tells of it."""

import re

from yarl import URL

MOST_MODELS = 1000
"""That anything is remembered of, for one provider. A client can name any model."""

_NAMES = {
    "api.openai.com": "openai",
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.cohere.ai": "cohere",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
}
"""By the end of the host's name, as OpenTelemetry's conventions call them."""
OLLAMA_TAG = re.compile(r":(latest|[\d.x]+b)\b")
_THIS_MACHINE = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1?|host\.(docker|containers)\.internal")


def is_on_this_machine(url: URL) -> bool:
    return bool(_THIS_MACHINE.fullmatch(url.host or ""))


def name_of(url: URL) -> str | None:
    host = f".{url.host}"
    return next((name for domain, name in _NAMES.items() if host.endswith(f".{domain}")), None)


def usual_apis(url: URL) -> tuple[str, ...]:
    name = name_of(url) or ""
    if name == "openai" or (name.startswith("azure") and url.path.rstrip("/").endswith("/openai/v1")):
        return ("responses", "chat")
    return ("messages", "chat") if name == "anthropic" else ("chat",)


def api_root(url: URL) -> URL:
    """Anthropic's own SDKs take its address without the `/v1`, so people give it that way."""
    if name_of(url) == "anthropic" and url.path == "/":
        return url.with_path("/v1").with_query(url.query)
    return url
