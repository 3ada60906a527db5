import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from aiograph import InMemorySaver, RetryPolicy, interrupt, telemetry
from aiograph.config import record_usage
from tests.support import Counted, line, thread


class Traces:
    def __init__(self):
        self.provider, self.exporter = TracerProvider(), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("app")

    @property
    def spans(self):
        return {span.name: span for span in self.exporter.get_finished_spans()}

    def path_to(self, name):
        by_id = {span.context.span_id: span for span in self.exporter.get_finished_spans()}
        span, names = self.spans[name], []
        while span is not None:
            names.insert(0, span.name)
            span = span.parent and by_id[span.parent.span_id]
        return names


@pytest.fixture
def traces():
    traces = Traces()
    telemetry.instrument(traces.provider)
    yield traces
    telemetry.uninstrument()


@pytest.mark.parametrize("call", ["invoke", "ainvoke", "stream"])
async def test_spans_lie_between_the_request_and_the_model(traces, call):
    def talk(state):
        with traces.tracer.start_as_current_span("model"):
            record_usage(total_tokens=3)
            record_usage(total_tokens=4)

    graph = line("a", ("child", line(("talk", talk)).compile(name="inner")), "z").compile(name="outer")
    with traces.tracer.start_as_current_span("request"):
        result = getattr(graph, call)({"value": "secret"})
        await result if call == "ainvoke" else [*result]
        traces.tracer.start_span("after").end()
    inner = ["node child", "run inner", "step", "node talk", "model"]
    assert traces.path_to("model") == ["request", "run outer", "step", *inner]
    assert traces.path_to("node z") == ["request", "run outer", "step", "node z"]
    assert traces.path_to("after") == ["request", "after"]
    assert traces.spans["node talk"].attributes["aiograph.usage.total_tokens"] == 7
    assert "secret" not in "".join(span.to_json() for span in traces.spans.values())


@pytest.mark.parametrize("record_state", [False, True])
async def test_a_failure_and_its_retries(traces, record_state):
    telemetry.instrument(traces.provider, record_state=record_state)
    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2)
    with pytest.raises(ConnectionError):
        await line("a", ("b", Counted("secret", 2)), retry_policy=policy).compile(name="g").ainvoke({})
    node = traces.spans["node b"]
    assert (node.status.is_ok, node.attributes["error.type"]) == (False, "ConnectionError")
    assert node.events[0].name == "retry"
    assert traces.spans["run g"].attributes["aiograph.status"] == "failed"
    assert ("secret failed" in node.to_json()) == record_state
    assert ("aiograph.update" in traces.spans["node a"].attributes) == record_state
    assert len(traces.exporter.get_finished_spans()) == 5


def test_a_pause_is_no_error_and_tracing_can_stop(traces):
    graph = line(("ask", lambda _: interrupt("?"))).compile(InMemorySaver())
    graph.invoke({}, thread())
    assert [(s.status.is_ok, s.attributes["aiograph.status"]) for s in traces.spans.values()] == [
        (True, "paused")
    ] * 3
    telemetry.uninstrument()
    graph.invoke({}, thread())
    assert len(traces.exporter.get_finished_spans()) == 3
