"""Metrics, traces, logs, and `hone bench --url`."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from conftest import HONE, eventually
from live_server import Server
from mock_model import http_server

SECRET = "a private question"
ASK = {"messages": [{"role": "user", "content": SECRET * 3}], "max_tokens": 7, "ignore_eos": True}


def test_metrics_count_what_happened_and_promtool_objects_only_to_vllms_colon(serve, tiny_models):
    with serve(tiny_models / "smol", tiny_models / "bert", "--served-model-name", 'a "b"\\', "bert") as server:
        usages = [server.json("/v1/chat/completions", ASK)["usage"] for _ in range(2)]
        server.send("/v1/chat/completions", ASK | {"n": 0})
        prompt, cached = (
            sum(usage["prompt_tokens"] for usage in usages),
            usages[1]["prompt_tokens_details"]["cached_tokens"],
        )
        expected = {
            "prompt_tokens_total": prompt, "generation_tokens_total": 14, "request_success_total": 2,
            "prefix_cache_queries_total": prompt, "prefix_cache_hits_total": cached, "cache_config_info": 1,
            "time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 12,
            "request_queue_time_seconds_count": 2, "e2e_request_latency_seconds_count": 2,
        }  # fmt: skip
        assert {name: server.metric(f"vllm:{name}") for name in expected} == expected and cached > 0
        assert server.metric("hone_request_errors_total") == 1
        phases = [server.metric(f"vllm:request_{phase}_time_seconds_sum") for phase in ["queue", "prefill", "decode"]]
        assert sum(phases) == pytest.approx(server.metric("vllm:e2e_request_latency_seconds_sum"), rel=0.2)
        text = server.send("/metrics").text
    verdict = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    # Its lint reserves the colon for recording rules, so it says the same of vLLM itself.
    assert all(line.startswith("vllm:") and "should not contain ':'" in line for line in verdict.stderr.splitlines()), (
        verdict.stderr
    )
    subprocess.run(["promtool", "check", "metrics"], input=text.replace("vllm:", "vllm_"), text=True, check=True)


@pytest.mark.parametrize("options", [[], ["--log-prompts"]])
def test_the_log_has_request_ids_and_prompts_only_when_asked(serve, tiny_models, options):
    with serve(tiny_models / "smol", *options) as server:
        given = server.send("/v1/chat/completions", ASK | {"colour": 1}, {"X-Request-Id": "mine"}).headers[
            "X-Request-Id"
        ]
        made = server.send("/v1/chat/completions", ASK | {"colour": 1, "guided_regex": f"({SECRET}"}).headers[
            "X-Request-Id"
        ]
        server.send("/v1/chat/completions", ASK | {"colour": 1})
        eventually(lambda: len(server.records()) == 4)
    records = {record.get("request_id"): record for record in server.records()}
    assert given == "mine" and (
        records[given]["completion_tokens"],
        records[given]["model"],
        records[made]["status"],
    ) == (7, "smol", 400)
    assert records[None]["field"] == "colour" and (SECRET in "".join(server.log)) == bool(options)


def test_a_log_that_nobody_reads_does_not_stop_the_server(tiny_models):
    with subprocess.Popen(
        [HONE, "serve", tiny_models / "smol", "--port", "0", "--log-prompts"], stderr=subprocess.PIPE, text=True
    ) as process:
        url = next(line for line in process.stderr if line.startswith("Serving")).split()[3]
        statuses = {
            Server(process, url, []).send("/completions", {"prompt": "a", "user": "a" * 60_000}).status
            for _ in range(50)
        }
        process.terminate()
        assert statuses == {200} and process.wait(10) == 0


@contextmanager
def collector(protocol, received):
    def over_http(handler, body):
        assert handler.path == "/v1/traces"
        received.append(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
        handler.begin(200)

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, _):
            received.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    if protocol == "http":
        with http_server(over_http) as url:
            yield url
        return
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_trace_continues_the_clients_and_is_sent_before_the_server_ends(serve, tiny_models, protocol):
    received, trace, parent = [], "ab" * 16, "cd" * 8
    with collector(protocol, received) as url, serve(tiny_models / "smol", "--otlp-traces-endpoint", url) as server:
        server.send("/v1/chat/completions", ASK, {"traceparent": f"00-{trace}-{parent}-01"})
        server.process.terminate()
        assert server.process.wait(20) == 0
    spans = {span.name: span for batch in received for span in batch.resource_spans[0].scope_spans[0].spans}
    whole = spans.pop("/v1/chat/completions")
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (trace, parent) and SECRET not in str(received)
    assert {name: span.parent_span_id for name, span in spans.items()} == dict.fromkeys(
        ["queue", "prefill", "decode"], whole.span_id
    )
    assert {pair.key: pair.value.int_value for pair in whole.attributes}["gen_ai.usage.completion_tokens"] == 7


def test_bench_counts_what_the_server_counts(serve, tiny_models, hone, scratch):
    with serve(tiny_models / "smol") as server:
        options = ["--url", server.url, "--prompt-tokens", 9, "--output-tokens", 5]
        levels = hone("bench", *options, "--concurrency", "1,4", "--requests", 12, "--max-latency", "1m")["levels"]
        assert [(level["concurrency"], level["succeeded"], level["mean_output_tokens"]) for level in levels] == [
            (1, 12, 5),
            (4, 12, 5),
        ]
        assert (
            server.metric("vllm:generation_tokens_total") == 5 * 25
            and levels[0]["goodput"] == levels[0]["requests_per_second"]
        )
        swept = hone("bench", "smol", *options, "--sweep", "--raw", "--duration", "100ms", "-o", "swept")["levels"]
    assert [level["concurrency"] for level in swept[:3]] == [1, 2, 4]
    assert (scratch / "swept.bench.html").read_text().count("<circle") == 9 * len(swept)


def test_bench_times_another_server_and_reports_its_failures(hone):
    count = iter(range(1000))

    def answer(handler, body):
        if "ignore_eos" in json.loads(body) or next(count) % 5 == 4:
            handler.begin(400 if b"ignore_eos" in body else 429)
            return handler.wfile.write(b'{"error": {"message": "no"}}')
        handler.begin(200)
        for delay, finish in [(0.1, None), (0.02, None), (0.02, "stop")]:
            time.sleep(delay)
            chunk = {"choices": [{"delta": {"content": "a"}, "finish_reason": finish}]}
            handler.wfile.write(f"data:{json.dumps(chunk)}\r\n\r\n".encode())

    with http_server(answer) as url:
        report = hone("bench", "theirs", "--url", url, "--rate", 40, "--requests", 20, "--max-ttft", "90ms")
    [level] = report["levels"]
    assert (level["succeeded"], level["errors"], level["goodput"], level["mean_output_tokens"]) == (
        16,
        {"status 429: no": 4},
        0,
        3,
    )
    assert (
        level["time_to_first_token"]["p50"] >= 0.1
        and level["latency"]["p50"] >= 0.14
        and "ignore_eos" in str(report["notes"])
    )
