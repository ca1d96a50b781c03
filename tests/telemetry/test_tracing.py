import subprocess
import sys

import pytest

from gateway import tool
from gateway.errors import ConfigError
from tests.support import needs
from tests.support.background import eventually
from tests.support.gateways import clean_environment
from tests.support.model import call, fail, say, whole

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def spans(monkeypatch):
    """A host program's provider. Gives the finished spans, once one of this name is among them."""
    needs.module("opentelemetry.sdk")
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # the public setter works once in a process

    def finished(last):
        eventually(lambda: last in [span.name for span in exporter.get_finished_spans()])
        return exporter.get_finished_spans()

    return finished


@tool()
async def stock(sku: str) -> int:
    """Units in stock."""
    from opentelemetry import trace

    with trace.get_tracer("shop").start_as_current_span("query"):
        return 3


def family(spans):
    names = {span.context.span_id: span.name for span in spans}
    return [(span.name, span.parent and names.get(span.parent.span_id)) for span in spans]


def test_a_turn_continues_the_callers_trace(spans, serve, model, streamed):
    model.will(call("stock", sku="private"), say("private"))
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}

    serve(stock).chat("private", model="agent", session="s1", stream=streamed, headers=headers)

    found = spans(request := "POST /openai/v1/chat/completions")
    assert family(found) == [
        ("chat test-model", "invoke_agent agent"),
        ("query", "execute_tool stock"),
        ("execute_tool stock", "invoke_agent agent"),
        ("chat test-model", "invoke_agent agent"),
        ("invoke_agent agent", request),
        (request, None),
    ]
    assert {span.context.trace_id for span in found} == {int(TRACE, 16)}
    assert found[-1].parent.span_id == int(PARENT, 16)
    assert found[0].attributes["gen_ai.response.finish_reasons"] == ("tool_calls",)
    assert found[-2].attributes["gen_ai.usage.input_tokens"] == 20
    assert found[-2].attributes["gen_ai.conversation.id"] == "s1"
    assert not any("private" in span.to_json() for span in found)


def test_a_failure_marks_its_spans(spans, serve, model):
    model.will(fail(500, code="overloaded"))

    serve().post_chat()

    assert [span.attributes["error.type"] for span in spans("POST /v1/chat/completions")] == ["overloaded"] * 3


def test_the_librarys_turn_is_a_child_of_the_hosts_span(spans, serve, model):
    from opentelemetry import trace

    gateway = serve()
    model.will(say("Hi"))

    async def job():
        with trace.get_tracer("host").start_as_current_span("job"):
            await gateway.kit.agent.run("Hi")

    gateway.run(job())

    assert family(spans("job"))[:2] == [("chat test-model", "invoke_agent agent"), ("invoke_agent agent", "job")]


@pytest.mark.slow
def test_the_variables_send_spans_to_a_collector_by_the_time_the_server_stops(spawn, model, new_model):
    needs.module("opentelemetry.sdk")
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    collector = new_model()
    collector.always(whole(b""))
    gateway = spawn(env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.removesuffix("/v1")})
    model.will(say("Hi"))

    gateway.post_chat()
    gateway.stop()

    sent = [each for r in collector.requests for each in ExportTraceServiceRequest.FromString(r.raw).resource_spans]
    names = {span.name for each in sent for scope in each.scope_spans for span in scope.spans}
    assert names == {"chat test-model", "turn", "POST /v1/chat/completions"}
    assert {each.key: each.value.string_value for each in sent[0].resource.attributes}["service.name"] == "toolway"


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"OTEL_TRACES_EXPORTER": "console"}, r'pip install "\.\[otel\]"'),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp, console or none"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
    ],
)
def test_traces_that_cannot_be_sent_stop_start_up_with_advice(serve, monkeypatch, variables, advice):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with pytest.raises(ConfigError, match=advice):
        serve()


@pytest.mark.slow
def test_nothing_is_imported_until_it_is_asked_for(tmp_path):
    program = """
import asyncio, sys, gateway
async def main():
    async with await gateway.build() as kit:
        kit.app
        print([name for name in sys.argv[1:] if name in sys.modules])
asyncio.run(main())
"""
    command = [sys.executable, "-c", program, "opentelemetry.sdk", "gateway.records.spans", "prometheus_client"]

    assert subprocess.check_output(command, cwd=tmp_path, env=clean_environment(), text=True) == "[]\n"
