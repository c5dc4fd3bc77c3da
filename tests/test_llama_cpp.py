"""GGUF files, both ways."""

import ctypes
import hashlib
import shutil

import gguf
import llama_cpp
import numpy as np
import pytest

from conftest import QUESTION, REAL_MODEL, fixture_of
from smollm2_to_gguf import convert


def test_llama_cpp_chats_with_our_file(main_job):
    model = llama_cpp.Llama(str(main_job[0]), verbose=False)
    reply = model.create_chat_completion([{"role": "user", "content": QUESTION}], temperature=0, max_tokens=200)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"
    for case in fixture_of("real")["texts"]:
        assert model.tokenize(case["text"].encode()) == case["ids"]


def test_the_report_describes_the_file(main_job):
    output, report, _ = main_job
    assert report["provenance"]["output"]["sha256"] == hashlib.sha256(output.read_bytes()).hexdigest()
    assert report["metrics"]["bytes"]["after"] == output.stat().st_size
    assert 0.002 < report["metrics"]["kl_divergence"]["after"] < 0.3
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(output).tensors}
    assert {name: kind for name, kind in types.items() if kind != "F32"} == report["provenance"]["settings"]["types"]


def quantized_by_llama_cpp(source, kind):
    output = source.with_name("theirs.gguf")
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(params)) == 0
    return output


def test_without_a_limit_the_size_is_that_of_llama_cpps_q4_k_m(main_job, f16_file):
    assert 0.995 < main_job[0].stat().st_size / quantized_by_llama_cpp(f16_file, "Q4_K_M").stat().st_size < 1.0001


FAMILIES = ["smol", "llama3", "llama2", "yarn", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5"]
FAMILIES += ["gemma3", "gemma4", "gemma4_moe", "phi3", "gpt2", "lfm2", "smollm3", "llava", "qwen3_5_vision"]
# llama.cpp has no sliding window for these.
WINDOWS = {"mistral": 70, "qwen2": 70}


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_gets_the_tokens_and_logits_of_transformers_from_our_file(name, hone, tiny_models):
    output, expected = tiny_models / f"{name}.gguf", fixture_of(name)
    # In a model named phi3, llama.cpp looks for tokens that a tiny vocabulary lacks.
    source = shutil.copytree(tiny_models / name, tiny_models / f"family-{FAMILIES.index(name)}")
    report = hone("optimize", source, "--type", "q8_0", "--calibration-tokens", 2048, "-o", output)
    assert any("llama.cpp ignores the sliding window" in note for note in report["notes"]) == (name in WINDOWS)
    assert report["metrics"]["kl_divergence"]["after"] < 0.05
    model = llama_cpp.Llama(str(output), logits_all=True, verbose=False)
    for case in expected["texts"]:
        assert model.tokenize(case["text"].encode()) == case["ids"]
    tokens = expected["tokens"][: WINDOWS.get(name)]
    model.eval(tokens)
    logits = model.scores[: len(tokens) : expected["position_step"], :: expected["token_step"]]
    wanted = np.array(expected["logits"][: len(logits)])
    errors = np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    # 8-bit rounding costs random weights up to a tenth, or more where it changes an expert; a wrong layout costs all.
    assert np.quantile(errors, 0.75) < 0.15


@pytest.fixture(scope="module")
def f16_file(scratch):
    convert(REAL_MODEL, scratch / "f16.gguf")
    return scratch / "f16.gguf"


# The last four mix in the types that the others get on wider models or with an importance matrix.
@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "IQ4_NL", "Q4_1", "Q5_K_M", "Q2_K", "IQ4_XS"])
def test_we_run_what_llama_cpp_quantized(kind, hone, f16_file):
    output = quantized_by_llama_cpp(f16_file, kind)
    reply = hone("chat", output, QUESTION, "--system", "Be brief.", "--temperature", 0, "--max-tokens", 16)
    peer = llama_cpp.Llama(str(output), logits_all=True, verbose=False)
    turns = f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    prompt, answer = peer.tokenize(turns.encode(), special=True), peer.tokenize(reply["text"].encode())
    assert len(prompt) == reply["prompt_tokens"] and len(answer) > 3
    peer.eval(prompt + answer)
    # Each of our tokens is llama.cpp's choice too, or nearly tied with it.
    for logits, token in zip(peer.scores[len(prompt) - 1 :], answer, strict=False):
        assert logits.max() - logits[token] < 0.5
    ours = {t["name"]: (t["type"], t["bytes"]) for t in hone("inspect", output)["tensors"]}
    assert ours == {t.name: (t.tensor_type.name, t.n_bytes) for t in gguf.GGUFReader(output).tensors}
