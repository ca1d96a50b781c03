"""Whether there are spans, and where they go. OpenTelemetry is imported only if somebody has asked for them."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from gateway.common.redaction import Secrets
from gateway.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

    from gateway.records.spans import Spans


def start(secrets: Secrets, stack: AsyncExitStack) -> "Spans | None":
    """A host program's tracer provider comes first. Without one, the OTEL_* variables may ask for ours."""
    if not _has_provider():
        if not (exporters := _exporters()):
            return None
        stack.push_async_callback(asyncio.to_thread, _install(exporters).force_flush)
    from gateway.records.spans import Spans

    return Spans(secrets)


def _has_provider() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return False
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def _exporters() -> set[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return set()
    named = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    exporters = set(named.lower().replace(",", " ").split()) - {"none"}
    if unknown := exporters - {"otlp", "console"}:
        raise ConfigError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {min(unknown)!r}.")
    if "otlp" in exporters and (protocol := _otlp("PROTOCOL")) not in (None, "http/protobuf"):
        raise ConfigError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, but spans are sent as http/protobuf. "
            "Unset it, and use the collector's HTTP port, usually 4318."
        )
    return exporters


def _otlp(setting: str) -> str | None:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}")
    return next(filter(None, map(os.environ.get, names)), None)


def _install(exporters: set[str]) -> "TracerProvider":
    """It becomes the process's provider, so that the spans of tools and plugins go the same way."""
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
    except ImportError:
        raise ConfigError(
            "The OTEL_* variables ask for traces, which need the otel extra. "
            'Run `pip install ".[otel]"` in your clone of Toolway, or set OTEL_TRACES_EXPORTER=none.'
        ) from None
    resource = Resource.create({"service.name": "toolway"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    if "otlp" in exporters:
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    if "console" in exporters:
        provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
    trace.set_tracer_provider(provider)
    return provider
