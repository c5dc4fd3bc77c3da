"""Triton's own client, over HTTP and over gRPC."""

import json
import queue
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import hf_hub_download
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_repository import GRAPHS, add, build, ensemble, step

X = np.float32([[[1, 3, 2]], [[6, 5, 4]]])


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_models):
    return build(tmp_path_factory.mktemp("repository"), tiny_models)


@pytest.fixture(scope="module")
def server(serve, root):
    with serve("--repository", root) as server:
        yield server


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def protocol(request):
    return request.param


def connect(protocol, server):
    return protocol.InferenceServerClient(server.url.removeprefix("http://"))


@pytest.fixture
def client(protocol, server):
    with connect(protocol, server) as client:
        yield client


def tensors(protocol, arrays, **options):
    return [
        protocol.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, **options)
        for name, array in arrays.items()
    ]


def texts(*items):
    return np.array([item.encode() for item in items], dtype=object)


def as_json(protocol):
    return {"as_json": True} if protocol is tritonclient.grpc else {}


def refusal(cause):
    return pytest.raises(InferenceServerException, match=cause)


def test_health_metadata_and_config(client, protocol):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("scale", "1")
    assert not client.is_model_ready("scale", "3") and not client.is_model_ready("missing")
    assert "binary_tensor_data" in client.get_server_metadata(**as_json(protocol))["extensions"]
    metadata = client.get_model_metadata("scale", **as_json(protocol))
    assert metadata["versions"] == ["1", "2"] and list(map(int, metadata["inputs"][0]["shape"])) == [-1, 1, 3]
    config = client.get_model_config("batched", **as_json(protocol))
    config = config.get("config", config)
    assert config["dynamic_batching"]["preferred_batch_size"] == [4] and config["platform"] == "onnxruntime_onnx"
    assert [(tensor["name"], tensor["data_type"]) for tensor in config["input"]] == [
        ("ids", "TYPE_INT64"),
        ("keep", "TYPE_BOOL"),
    ]


def test_versions_outputs_and_classes(client, protocol):
    inputs = tensors(protocol, {"x": X})
    assert (client.infer("scale", inputs, model_version="1").as_numpy("y") == 2 * X[:, 0]).all()
    assert (client.infer("scale", inputs).as_numpy("y") == 3 * X[:, 0]).all()
    classes = client.infer("scale", inputs, outputs=[protocol.InferRequestedOutput("y", class_count=1)]).as_numpy("y")
    assert classes.tolist() == [[b"9.000000:1:green"], [b"18.000000:0:red"]]
    inputs = tensors(protocol, {"ids": np.int64([[2, 0], [1, 1]]), "keep": np.array([[True], [False]])})
    result = client.infer("lookup", inputs, outputs=[protocol.InferRequestedOutput("doubled")])
    assert result.as_numpy("doubled").dtype == np.int64 and result.as_numpy("found") is None
    assert client.infer("lookup", inputs).as_numpy("found").tolist() == [[30, 10], [0, 0]]


def test_bad_tensors_are_refused_by_name(client, protocol):
    keep = {"keep": np.array([[True]])}
    for model, arrays, cause in [
        ("scale", {"x": X[:, 0]}, "shape"),
        ("scale", {"x": X.astype(np.float64)}, "must be FP32"),
        ("scale", {"x": np.tile(X, (5, 1, 1))}, "from 1 to 8"),
        ("scale", {"z": X}, "no input z"),
        ("lookup", keep, "ids is required"),
        ("lookup", keep | {"ids": np.int64([[2**40]])}, "beyond 32 bits"),
        ("embedder", {"text_input": np.array([b"\xff"], dtype=object)}, "UTF-8"),
        ("missing", {"x": X}, "not served"),
    ]:
        with refusal(cause):
            client.infer(model, tensors(protocol, arrays))


def test_tensors_as_json_and_bodies_that_lie(server):
    http = tritonclient.http
    with connect(http, server) as client:
        outputs = [http.InferRequestedOutput("y", binary_data=False)]
        result = client.infer("scale", tensors(http, {"x": X}, binary_data=False), outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine" and result.get_output("y")["data"] == [3, 9, 6, 18, 15, 12]
    for shape, size, extra, cause in [
        ([1, 1, 3], 12, 8, "ends inside"),
        ([1, 1, 3], 12, 13, "no input"),
        ([2**62, 4, 1], 0, 0, "elements"),
    ]:
        head = json.dumps(
            {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "parameters": {"binary_data_size": size}}]}
        )
        answer = server.send(
            "/v2/models/scale/infer", head.encode() + bytes(extra), {"Inference-Header-Content-Length": str(len(head))}
        )
        assert answer.status == 400 and cause in answer.json()["error"]
    assert server.json("/v2/models/scale/versions/1/generate", {"x": [1, 2, 3]})["y"] == [2, 4, 6]


def test_requests_share_a_batch_and_a_bad_one_fails_alone(client, protocol, server):
    def ask(index):
        with connect(protocol, server) as own:
            try:
                inputs = tensors(protocol, {"ids": np.int64([[index]]), "keep": np.array([[True]])})
                return own.infer("batched", inputs).as_numpy("found").item()
            except InferenceServerException:
                return None

    client.load_model("batched")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [0, 1, 2, 1])) == [10, 20, 30, 20]
        [stats] = client.get_inference_statistics("batched", **as_json(protocol))["model_stats"]
        assert [
            int(count)
            for count in [stats["inference_count"], stats["execution_count"], stats["batch_stats"][0]["batch_size"]]
        ] == [4, 1, 4]
        assert list(pool.map(ask, [0, 99, 2, 1])) == [10, None, 30, 20]
    assert 'nv_inference_request_failure{model="batched",version="1"} 1' in server.send("/v2/metrics").text


def test_each_sequence_keeps_its_own_state(client, protocol):
    def add_to(sequence, value, **place):
        return (
            client.infer("running_sum", tensors(protocol, {"x": np.int32([[value]])}), sequence_id=sequence, **place)
            .as_numpy("total")
            .item()
        )

    assert [add_to(7, 1, sequence_start=True), add_to("7", 5, sequence_start=True), add_to(7, 2), add_to("7", 5)] == [
        101,
        105,
        103,
        110,
    ]
    assert [add_to(7, 4, sequence_end=True), add_to("7", 1, sequence_start=True)] == [1107, 101]
    with refusal("has ended"):
        add_to(7, 1)
    with refusal("needs a sequence_id"):
        add_to(0, 1)
    config = {"max_batch_size": 4, "sequence_batching": {"max_sequence_idle_microseconds": 1000}}
    client.load_model("scale", config=json.dumps(config))
    inputs = tensors(protocol, {"x": X[0]})
    client.infer("scale", inputs, sequence_id=1, sequence_start=True)
    time.sleep(0.05)
    with refusal("idle"):
        client.infer("scale", inputs, sequence_id=1)
    client.load_model("scale")


def test_a_stream_keeps_sequences_in_order_and_text_comes_in_parts(server):
    grpc, answers = tritonclient.grpc, queue.Queue()
    with connect(grpc, server) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for index in range(60):
            inputs = tensors(grpc, {"x": np.int32([[index]])})
            client.async_stream_infer(
                "running_sum", inputs, sequence_id=1 + index % 3, sequence_start=index < 3, request_id=str(index)
            )
        totals = {
            int(answer.get_response().id): answer.as_numpy("total").item()
            for answer in (answers.get(timeout=30) for _ in range(60))
        }
        assert totals == {index: 100 + sum(range(index % 3, index + 1, 3)) for index in range(60)}
        client.async_stream_infer("missing", inputs)
        assert "not served" in answers.get(timeout=30).message()
        settings = {"temperature": 0, "max_tokens": 20}
        inputs = {
            "text_input": texts("the"),
            "stream": np.array([True]),
            "sampling_parameters": texts(json.dumps(settings)),
        }
        client.async_stream_infer("writer", tensors(grpc, inputs))
        parts = [answers.get(timeout=30)]
        while not parts[-1].get_response().parameters["triton_final_response"].bool_param:
            parts.append(answers.get(timeout=30))
    expected = server.json("/v1/completions", {"prompt": "the", **settings})["choices"][0]["text"]
    assert len(parts) > 2 and "".join(part.as_numpy("text_output")[0].decode() for part in parts) == expected
    body = {"text_input": "the", "parameters": {"temperature": "0", "max_tokens": 20}}
    assert server.json("/v2/models/writer/generate", body)["text_output"] == "the" + expected
    assert (
        "".join(event["text_output"] for event in server.send("/v2/models/writer/generate_stream", body).events())
        == expected
    )


def test_an_ensemble_chains_models(client, protocol, server):
    result = client.infer(
        "a_chain", tensors(protocol, {"topic": texts("the cat")}), parameters={"seed": 4, "max_tokens": 6}
    )
    story = (
        "the cat"
        + server.json("/v1/completions", {"prompt": "the cat", "seed": 4, "max_tokens": 6})["choices"][0]["text"]
    )
    assert result.as_numpy("story").tolist() == [story.encode()]
    assert result.as_numpy("vector").tolist() == [
        server.json("/v1/embeddings", {"input": story})["data"][0]["embedding"]
    ]


def test_models_come_and_go_and_a_failed_load_leaves_the_old_one(client, protocol, root):
    def states():
        index = client.get_model_repository_index(**as_json(protocol))
        return [
            entry.get("state")
            for entry in (index["models"] if isinstance(index, dict) else index)
            if entry["name"] == name
        ]

    def result():
        return client.infer(name, tensors(protocol, {"x": X[0]})).as_numpy("y")[0, 0]

    name = f"late_{protocol.__name__[-4:]}"
    add(root, name, None, {1: GRAPHS["scale"] % "5.0"})
    assert states() == [None]
    client.load_model(name)
    assert states() == ["READY"] and result() == 5
    (root / name / "2").mkdir()
    (root / name / "2/model.onnx").write_text("damaged")
    with refusal("ONNX file"):
        client.load_model(name)
    assert result() == 5
    shutil.copy(root / "scale/2/model.onnx", root / name / "2")
    client.load_model(name)
    assert result() == 3
    client.unload_model(name)
    assert states() == ["UNAVAILABLE"] and not client.is_model_ready(name)
    tensor = '{ name: "%s" data_type: TYPE_FP32 dims: [1, 3] }'
    for steps, cause in [
        ([step(name, {"x": "in"}, {"y": "out"})], "step of itself"),
        ([step("scale", {"x": "other"}, {"y": "out"})], "nothing gives"),
        ([step("lookup", {"ids": "in"}, {"found": "out"})], "both FP32 and INT64"),
        ([step("../scale", {"x": "in"}, {"y": "out"})], "no model"),
    ]:
        (root / name / "config.pbtxt").write_text(ensemble(tensor % "in", tensor % "out", *steps))
        with refusal(cause):
            client.load_model(name)


def test_no_request_names_a_file_outside_the_repository(client, server, root):
    outside = root.parent / "outside"
    shutil.copytree(root / "lookup", outside, dirs_exist_ok=True)
    for name in ["..%2Foutside", str(outside).replace("/", "%2F"), "lookup%2F..%2F..%2Foutside", "%2E%2E"]:
        assert server.send(f"/v2/repository/models/{name}/load", {}).status == 404
    for model, config in [
        ("lookup", {"default_model_filename": str(outside / "1/model.onnx")}),
        ("lookup", {"default_model_filename": "../../../outside/1/model.onnx"}),
        ("writer", {"parameters": {"chat_template": {"string_value": "../../outside/1/model.onnx"}}}),
    ]:
        with refusal("not a plain name"):
            client.load_model(model, config=json.dumps(config))
    with refusal("must be in the repository"):
        client.load_model("lookup", config="{}", files={"file:1/model.onnx": b"a"})


def test_a_published_onnx_model_agrees_with_its_checkpoint(serve, tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    (tmp_path / "onnx/1").mkdir(parents=True)
    (tmp_path / "onnx/1/model.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with serve(model, "--repository", tmp_path) as server, connect(tritonclient.http, server) as client:
        ids = np.int64([server.json("/tokenize", {"model": model, "prompt": "My card has not arrived."})["tokens"]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = client.infer("onnx", tensors(tritonclient.http, inputs)).as_numpy("last_hidden_state")[0].mean(axis=0)
        own = client.infer(
            model, tensors(tritonclient.http, {"text_input": texts("My card has not arrived.")})
        ).as_numpy("embedding")
    assert own[0] @ mean / np.linalg.norm(mean) > 0.9999
