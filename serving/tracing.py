"""An OpenTelemetry span for each request, with vLLM's name and attributes. It needs `otel`."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from flashjax.errors import require
from serving.request_record import RequestRecord

_PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_EXPORT_SECONDS = 5  # Also the longest that an exit waits for a collector that is down.
_ATTRIBUTES = {
    "request_id": "gen_ai.request.id",
    "reply_id": "gen_ai.response.id",
    "method": "http.request.method",
    "status": "http.response.status_code",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.completion_tokens",
    "queue_time": "gen_ai.latency.time_in_queue",
    "time_to_first_token": "gen_ai.latency.time_to_first_token",
    "duration": "gen_ai.latency.e2e",
    "cause": "error.message",
}


class Tracing:
    """Owns the exporter and its thread. A span is made once its request has ended."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "flashjax"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("flashjax")

    def send(
        self,
        record: RequestRecord,
        fields: Mapping[str, Any],
        route: str,
        headers: Mapping[str, str],
    ) -> None:
        attributes = {_ATTRIBUTES[name]: fields[name] for name in fields.keys() & _ATTRIBUTES}
        end = time.time_ns()
        span = self._tracer.start_span(
            "llm_request" if record.group else route,
            context=TraceContextTextMapPropagator().extract(headers),
            kind=SpanKind.SERVER,
            attributes=attributes | _generation_attributes(record, fields),
            start_time=end - int(fields["duration"] * 1e9),
        )
        if record.has_failed and not 400 <= record.status < 500:
            span.set_status(StatusCode.ERROR, record.cause)
        span.end(end)

    def close(self) -> None:
        self._provider.shutdown()


def _generation_attributes(record: RequestRecord, fields: Mapping[str, Any]) -> dict[str, Any]:
    if not record.group:
        return {}
    params, attributes = record.group.requests[0].params, dict[str, Any]()
    for name in "temperature", "top_p", "max_tokens", "n":
        attributes[f"gen_ai.request.{name}"] = getattr(params, name)
    attributes["gen_ai.response.model"] = record.model
    if {"queue_time", "time_to_first_token"} <= fields.keys():
        queue, first = fields["queue_time"], fields["time_to_first_token"]
        last = max(each.last_token for each in record.group.stats) - record.group.arrived
        spent = {"prefill": first - queue, "decode": last - first, "inference": last - queue}
        attributes |= {f"gen_ai.latency.time_in_model_{k}": max(v, 0.0) for k, v in spent.items()}
    return {name: value for name, value in attributes.items() if value is not None}


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, gRPC is the default. An endpoint that ends in HTTP's path needs no variable."""
    default = "http/protobuf" if endpoint.endswith("/v1/traces") else "grpc"
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), default)
    holds = protocol in ("grpc", "http/protobuf")
    require(holds, _PROTOCOL_VARIABLES[0], protocol, "grpc or http/protobuf")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        insecure = not endpoint.startswith("https://")
        return grpc.OTLPSpanExporter(endpoint, insecure, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
