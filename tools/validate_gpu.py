#!/usr/bin/env python3
"""Check a built hone on a GPU, then time it on an 8B-shaped model beside PyTorch and the card's ceilings.

It needs no network and no Rust: only torch, transformers and peft, and 40 GB each of disk and GPU memory. All its
models have random weights. It exits with 1 if a check fails, and with 3 if only a figure is short of its bar.
"""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
SHAPES = {
    "8b": dict(zip(SIZES, [4096, 14336, 32, 32, 8], strict=True), vocab_size=128256),
    "tiny": dict(zip(SIZES, [64, 128, 2, 2, 1], strict=True), vocab_size=320),
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma3_text": {"head_dim": 32, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PROMPT_TOKENS, TEXTS_IN_STEP, RANK = 512, 4, 16
TOLERANCE = 1e-3
# hone then finds the NVRTC and cuBLASLt that came with torch.
ENVIRONMENT = os.environ | {"VIRTUAL_ENV": sys.prefix}


def make_model(folder: Path, family: str, settings: dict[str, Any], device: str) -> Any:
    """Its tokenizer has a token for each byte."""
    torch.manual_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=8192, **ids, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return model


def write_texts(path: Path, count: int, letters: int) -> Path:
    rng = random.Random(0)
    path.write_text(
        "".join(json.dumps({"text": "".join(rng.choices("abcdefg", k=letters))}) + "\n" for _ in range(count))
    )
    return path


@dataclass
class Run:
    binary: Path
    work: Path
    failures: list[str] = field(default_factory=list)
    shortfalls: list[str] = field(default_factory=list)

    def hone(self, *words: object, under: tuple[str, ...] = ()) -> Any:
        command = [*under, str(self.binary), *map(str, words), "--json"]
        done = subprocess.run(command, cwd=self.work, env=ENVIRONMENT, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(f"FAILED: {' '.join(command)}\n{done.stdout}{done.stderr}")
        return json.JSONDecoder().raw_decode(done.stdout, done.stdout.index("{"))[0]

    def tune(self, model: Path, texts: Path, steps: int, *options: object) -> Any:
        settings = ["--rank", RANK, "--batch", TEXTS_IN_STEP, "--steps", steps, "--validation-share", 0]
        return self.hone("tune", "pretrain", model, "--data", texts, *settings, *options, "--overwrite", "-o", "tuned")

    def check(self, name: str, holds: bool) -> None:
        print(f"{'ok' if holds else 'FAILED':7}{name}", flush=True)
        self.failures += [] if holds else [name]

    def figure(self, name: str, found: float, bar: float) -> None:
        print(f"{'ok' if found >= bar else 'SHORT':7}{name}: {found:.2f}, where the bar is {bar}", flush=True)
        self.shortfalls += [] if found >= bar else [name]


def check_family(run: Run, family: str) -> None:
    model, texts = run.work / family, write_texts(run.work / "short.jsonl", 40, 30)
    make_model(model, family, SHAPES["tiny"] | FAMILIES[family] | {"initializer_range": 0.1}, "cpu")

    def results(*device: str) -> tuple[str, list[float]]:
        options = ["--raw", "--temperature", 0, "--max-tokens", 24, "--kv-type", "f32"]
        reply = run.hone("chat", model, "a prompt that is longer than one page of the cache", *options, *device)
        plots = run.tune(model, texts, 10, *device)["plots"]
        losses = next(plot for plot in plots if plot["title"] == "Loss")["series"][0]["points"]
        return reply["text"], [loss for _, loss in losses]

    (text, losses), (right_text, right_losses) = (
        results("--device", "cuda", "--gpu-math", "f32"),
        results("--device", "cpu"),
    )
    run.check(f"{family} generates as on the CPU", text == right_text)
    error = max(abs(found - right) for found, right in zip(losses, right_losses, strict=True))
    run.check(f"{family} trains ten steps as on the CPU, within {error:.1e}", len(losses) == 10 and error < TOLERANCE)


def rate(tokens: int, work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(8):
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return tokens / statistics.median(times[2:])


def time_pytorch(model: Any, device: str) -> tuple[float, float]:
    """Tokens a second of prefill, and of LoRA without checkpointing."""
    tokens = torch.randint(256, (TEXTS_IN_STEP, PROMPT_TOKENS), device=device)
    with torch.inference_mode():
        prefill = rate(PROMPT_TOKENS, lambda: model(tokens[:1], logits_to_keep=1), device)
    adapter = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, adapter).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return prefill, rate(tokens.numel(), step, device)


def benchmark(run: Run, shape: dict[str, int], device: str, steps: int) -> None:
    folder, quantized, cuda = run.work / "large", run.work / "q4_0.gguf", ["--device", "cuda"]
    their_prefill, their_lora = time_pytorch(make_model(folder, "llama", shape, device), device)
    gc.collect()
    torch.cuda.empty_cache()
    texts = write_texts(run.work / "long.jsonl", TEXTS_IN_STEP * steps, PROMPT_TOKENS - 1)
    held_out = write_texts(run.work / "held-out.jsonl", 1, PROMPT_TOKENS)
    run.hone("optimize", folder, "--type", "q4_0", "--method", "rtn", "--held-out", held_out, *cuda, "-o", quantized)
    ceilings = run.hone("profile", quantized, "--only", "decode", *cuda)["ceilings"]
    bandwidth, operations = ceilings["bytes_per_second"], ceilings["float_operations_per_second"]
    print(f"The card reads {bandwidth / 1e9:.0f} GB/s, and does {operations / 1e12:.0f} BF16 TFLOP/s")
    for name, model, bar in [("BF16", folder, 0.7), ("Q4_0", quantized, 0.5)]:
        speeds = run.hone("bench", model, "--only", "decode,prefill_512", *cuda)["tokens_per_second"]
        print(f"{name}: {speeds['decode']:.1f} tokens/s in decode, and {speeds['prefill_512']:.0f} in prefill")
        # A step reads one row of the table, and all of every other tensor.
        read = sum(own["bytes"] for own in run.hone("inspect", model)["tensors"] if own["name"] != "token_embd.weight")
        run.figure(f"{name} decode over the card's bandwidth", speeds["decode"] * read / bandwidth, bar)
        if model == folder:
            run.figure(f"Prefill over PyTorch's {their_prefill:.0f} tokens/s", speeds["prefill_512"] / their_prefill, 1)
    # The first run compiles the kernels.
    run.tune(folder, texts, 1, *cuda)
    lora = run.tune(folder, texts, steps, *cuda)["metrics"]["tokens_per_second"]["after"]
    run.figure(f"LoRA over PEFT's {their_lora:.0f} tokens/s", lora / their_lora, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hone", type=Path, help="the binary")
    parser.add_argument("--sanitize", action="store_true", help="check the kernels under compute-sanitizer too")
    parser.add_argument(
        "--only", nargs="+", choices=["kernels", "models", "speed"], default=["kernels", "models", "speed"]
    )
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="of the model that is timed")
    parser.add_argument("--steps", type=int, default=20, help="of LoRA in hone")
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(args.hone.resolve(), Path(folder))
        if "kernels" in args.only:
            findings = run.hone("doctor", "--kernels")["findings"]
            print("\n".join(f"{own['status']:7} {own['subject']}: {own['found']}" for own in findings))
            run.check(
                "cuBLASLt is there", all(own["status"] == "ok" for own in findings if own["subject"] == "cublaslt")
            )
            for tool in ["memcheck", "racecheck", "synccheck"] if args.sanitize else []:
                # Asking for a kernel's parameters ends with a refusal, which is no fault.
                options = ("--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no")
                run.hone("doctor", "--kernels", under=("compute-sanitizer", *options))
                print(f"ok      compute-sanitizer's {tool}")
        for family in FAMILIES if "models" in args.only else []:
            check_family(run, family)
        if "speed" in args.only:
            benchmark(run, SHAPES[args.shape], args.torch_device, args.steps)
    raise SystemExit(1 if run.failures else 3 if run.shortfalls else 0)


if __name__ == "__main__":
    main()
