"""A repository in Triton's layout, with small ONNX models whose right answers are plain."""

import shutil

import numpy as np
import onnx.parser

GRAPHS = {
    "scale": "(float[n, 3] x) => (float[n, 3] y) { k = Constant<value_float = %s>()  y = Mul(x, k) }",
    "lookup": """(int64[n, m] ids, bool[n, 1] keep) => (float[n, m] found, int64[n, m] doubled) {
        table = Constant<value = float[3] {10, 20, 30}>()  zero = Constant<value_float = 0.0>()
        all = Gather(table, ids)  found = Where(keep, all, zero)  doubled = Add(ids, ids) }""",
    "running_sum": """(int32[n, 1] x, int32[n, 1] before, int32[n, 1] is_last)
        => (int32[n, 1] after, int32[n, 1] total) {
        after = Add(x, before)  k = Constant<value = int32 {1000}>()
        bonus = Mul(is_last, k)  total = Add(after, bonus) }""",
}
SCALE = """
backend: "onnxruntime"
max_batch_size: 8
input [{ name: "x", data_type: TYPE_FP32, dims: [1, 3], reshape: { shape: [3] } }]
output [{ name: "y", data_type: TYPE_FP32, dims: [3], label_filename: "labels.txt" }]
version_policy: { all { } }
instance_group [{ count: 2, kind: KIND_CPU }]
"""
BATCHED = "max_batch_size: 8 dynamic_batching { preferred_batch_size: [4] max_queue_delay_microseconds: 20000000 }"
RUNNING_SUM = """
platform: "onnxruntime_onnx"
max_batch_size: 4
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input [{ name: "is_last" control [{ kind: CONTROL_SEQUENCE_END int32_false_true: [0, 1] }] }]
  state [{
    input_name: "before" output_name: "after" data_type: TYPE_INT32 dims: [1]
    initial_state { name: "start" data_type: TYPE_INT32 dims: [1] data_file: "hundred" }
  }]
}
"""


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    entries = " ".join(
        f'{name} {{ key: "{key}" value: "{value}" }}' for name, pairs in maps for key, value in pairs.items()
    )
    return f'step {{ model_name: "{model}" model_version: {version} {entries} }}'


def ensemble(inputs, outputs, *steps):
    return f'platform: "ensemble" input [{inputs}] output [{outputs}] ensemble_scheduling {{ {" ".join(steps)} }}'


def add(root, name, config, versions=None):
    (root / name).mkdir()
    if config:
        (root / name / "config.pbtxt").write_text(config)
    for version, graph in (versions or {}).items():
        (root / name / str(version)).mkdir()
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
        onnx.save(model, root / name / str(version) / "model.onnx")


def build(root, tiny_models):
    add(root, "scale", SCALE, {1: GRAPHS["scale"] % "2.0", 2: GRAPHS["scale"] % "3.0"})
    (root / "scale/labels.txt").write_text("red\ngreen\nblue\n")
    add(root, "batched", BATCHED, {1: GRAPHS["lookup"]})
    add(root, "lookup", None, {1: GRAPHS["lookup"]})
    add(root, "running_sum", RUNNING_SUM, {1: GRAPHS["running_sum"]})
    (root / "running_sum/initial_state").mkdir()
    np.int32([100]).tofile(root / "running_sum/initial_state/hundred")
    shutil.copytree(tiny_models / "bert", root / "embedder/1")
    add(root, "writer", 'backend: "vllm" instance_group [{ count: 1 kind: KIND_MODEL }]')
    (root / "writer/1").mkdir()
    (root / "writer/1/model.json").write_text(f'{{"model": "{tiny_models / "smol"}", "gpu_memory_utilization": 0.5}}')
    inputs = '{ name: "topic" data_type: TYPE_STRING dims: [1] }'
    outputs = (
        '{ name: "story" data_type: TYPE_STRING dims: [1] }, { name: "vector" data_type: TYPE_FP32 dims: [1, -1] }'
    )
    steps = [
        step("embedder", {"text_input": "story"}, {"embedding": "vector"}),
        step("writer", {"text_input": "topic"}, {"text_output": "story"}),
    ]
    add(root, "a_chain", ensemble(inputs, outputs, *steps))
    return root
