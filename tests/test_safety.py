"""Keys, origins, limits, clients that stall or leave, and the end of a server."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from conftest import HONE, ROOT, eventually
from live_server import Server

SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 300_000, "ignore_eos": True}
LOAD = "/v2/repository/models/smol/load"


def key(name):
    return {"Authorization": f"Bearer {name}"}


def begin(server, body, route="/v1/completions"):
    connection, text = socket.create_connection(server.address, timeout=30), json.dumps(body)
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def load(server):
    return [
        server.metric(name)
        for name in ["vllm:num_requests_running", "vllm:num_requests_waiting", "hone_kv_pages_in_use"]
    ]


def test_keys_and_their_rates(serve, tiny_models):
    with serve(tiny_models / "smol", "--api-key", "one,two", "--rate-limit", 3, HONE_ADMIN_KEY="admin") as server:
        assert [server.send(route).status for route in ["/health", "/v1/health/live", "/v1/health/ready", "/"]] == [
            200
        ] * 4
        assert [
            server.send(route, None, key("on")).status for route in ["/v1/models", "/metrics", "/v1/stats", "/v2"]
        ] == [401] * 4
        assert [server.send(LOAD, {}, key(name)).status for name in ["", "two", "admin"]] == [401, 403, 200]
        answers = [server.send("/v1/completions", SHORT, key("one")) for _ in range(4)]
        assert [answer.status for answer in answers] == [200, 200, 200, 429] and 1 <= int(
            answers[3].headers["Retry-After"]
        ) <= 20
        kept = server.send("/v1/responses", {"input": "a", "max_output_tokens": 1}, {"x-api-key": "two"}).json()["id"]
        assert [server.send(f"/v1/responses/{kept}", None, key(name)).status for name in ["one", "two"]] == [404, 200]
        with tritonclient.grpc.InferenceServerClient(server.url.removeprefix("http://")) as client:
            assert client.is_server_ready() and client.is_model_ready("smol", headers={"authorization": "Bearer one"})
            for headers, cause in [({}, "UNAUTHENTICATED"), ({"authorization": "Bearer two"}, "PERMISSION_DENIED")]:
                with pytest.raises(InferenceServerException, match=cause):
                    client.unload_model("smol", headers=headers)
        assert not any(word in "".join(server.log) for word in ["Bearer", '"one"', '"two"'])
    with serve(tiny_models / "smol", "--admin-key", "admin") as server:
        assert [server.send("/v1/completions", SHORT).status, server.send(LOAD, {}).status] == [200, 403]


def test_only_its_own_origin_and_allowed_ones_may_call(serve, tiny_models):
    with serve(tiny_models / "smol", "--allow-origin", "https://friend.example") as server:
        for headers, status in [
            ({"Origin": server.url}, 200),
            ({"Origin": "https://friend.example"}, 200),
            ({"Origin": "https://other.example"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "http://rebound.example", "Host": "rebound.example"}, 403),
            ({"Host": "rebound.example"}, 403),
        ]:
            answer = server.send("/v1/completions", SHORT, headers)
            assert answer.status == status, headers
            assert ("Access-Control-Allow-Origin" in answer.headers) == ("friend" in str(headers))
        asked = {"Origin": "https://friend.example", "Access-Control-Request-Headers": "authorization"}
        assert server.send(LOAD, None, asked, "OPTIONS").headers["Access-Control-Allow-Headers"] == "authorization"


def test_a_disconnect_frees_work_that_is_queued_reading_or_running(serve, endless):
    with serve(endless, "--max-queue", 66, "--no-speculation") as server:
        running = [begin(server, ENDLESS | {"stream": index % 2 == 0}) for index in range(63)]
        eventually(lambda: load(server)[0] == 63)
        reading = begin(server, {"prompt": [5, 6, 7] * 100_000})
        eventually(lambda: load(server)[0] == 64)
        queued = [begin(server, ENDLESS), begin(server, {"text_input": "a"}, "/v2/models/endless/generate_stream")]
        eventually(lambda: load(server)[1] == 2)
        refused = server.send("/v1/completions", SHORT)
        assert (refused.status, refused.headers["Retry-After"], refused.json()["error"]["code"]) == (
            429,
            "1",
            "overloaded",
        )
        for connections, left in [(queued, [64, 0]), ([reading], [63, 0]), (running, [0, 0, 0])]:
            for connection in connections:
                connection.close()
            eventually(lambda left=left: load(server)[: len(left)] == left)
        assert server.metric("vllm:request_success_total", "abort") == server.metric("hone_requests_total", "499") == 66
        with tritonclient.grpc.InferenceServerClient(server.url.removeprefix("http://")) as client:
            text = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
            text.set_data_from_numpy(np.array([b"a"], dtype=object))
            with pytest.raises(InferenceServerException, match="DEADLINE|CANCELLED"):
                client.infer(
                    "endless", [text], parameters={"max_tokens": 300_000, "ignore_eos": True}, client_timeout=0.3
                )
            eventually(lambda: load(server) == [0, 0, 0])


def test_clients_that_stall_are_dropped(serve, endless):
    with serve(endless, "--client-timeout", "300ms", "--max-body-size", "10kB") as server:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        for sent, answer in [
            (b"", b""),
            (head, b""),
            (b"PRI * HT", b""),
            (head + b"Content-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
        ]:
            with socket.create_connection(server.address, timeout=30) as connection:
                connection.sendall(sent)
                assert connection.recv(12) == answer
        with begin(server, ENDLESS | {"stream": True, "logprobs": 20, "n": 16}):
            eventually(lambda: server.metric("vllm:request_success_total", "abort") == 16)
        assert server.send("/v1/completions", {"prompt": "a" * 10_000}).status == 413
        assert "nesting" in server.send("/v1/completions", b'{"a":' * 65).text


def test_sigterm_finishes_what_has_begun_and_takes_no_more(serve, endless):
    body = ENDLESS | {"max_tokens": 4000, "stream": True, "stream_options": {"include_usage": True}}
    with (
        serve(endless, "--no-speculation") as server,
        ThreadPoolExecutor() as pool,
        socket.create_connection(server.address),
    ):
        answer = pool.submit(server.send, "/v1/completions", body)
        eventually(lambda: load(server)[0] == 1)
        server.process.terminate()
        assert answer.result().events()[-1]["usage"]["completion_tokens"] == 4000
        assert server.process.wait(10) == 0
    with serve(endless, "--drain-timeout", "200ms") as server, begin(server, ENDLESS):
        eventually(lambda: load(server)[0] == 1)
        server.process.terminate()
        assert server.process.wait(10) == 1
    assert "1 request(s) unfinished" in server.log[-1]


def test_it_is_live_but_not_ready_while_it_loads():
    with socket.create_server(("127.0.0.1", 0)) as silent_hub, socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
        spare.close()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": "unused"}
        with subprocess.Popen(
            [HONE, "serve", "owner/name", "--port", str(port)], env=environment, text=True
        ) as process:
            silent_hub.settimeout(30)
            with silent_hub.accept()[0]:
                server = Server(process, f"http://127.0.0.1:{port}", [])
                statuses = [
                    server.send(f"/v{version}/health/{check}").status for version in "12" for check in ["live", "ready"]
                ]
                process.terminate()
                assert statuses == [200, 503] * 2 and process.wait(10) == 0


def test_new_weights_under_an_old_name_answer_as_in_a_cold_server(serve, tiny_models, tmp_path):
    (tmp_path / "model/1").mkdir(parents=True)
    body, file = {"prompt": [5, 6, 7] * 30, "temperature": 0}, tmp_path / "model/1/model.json"
    file.write_text(json.dumps({"model": str(tiny_models / "smol")}))
    with serve("--repository", tmp_path) as server, serve(tiny_models / "qwen3") as cold:
        before = server.json("/v1/completions", body)["choices"]
        file.write_text(json.dumps({"model": str(tiny_models / "qwen3")}))
        server.json("/v2/repository/models/model/load", {})
        assert (
            before != server.json("/v1/completions", body)["choices"] == cold.json("/v1/completions", body)["choices"]
        )


def test_a_short_soak(tiny_models):
    command = [sys.executable, ROOT / "benchmarks/soak.py", tiny_models / "smol", "--hone", HONE, "--seconds", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
