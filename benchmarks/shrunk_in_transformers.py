#!/usr/bin/env python3
"""Prune, distill and export a model, and hold what `transformers` makes of each result against hone's own figures.

Needs torch, transformers, accelerate and compressed-tensors. The logits of one window are compared with activations in
float, as `hone serve` has them. The perplexity of the windows that hone measured on covers their rounding too.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import disable_quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 4
TOLERANCE = 0.01
# A last bit that differs can round an activation the other way, and every later layer then rounds differently.
ROUNDED_TOLERANCE = 0.03
LOGIT_TOLERANCE = 2e-3


def logit_error(model: Any, folder: Path, tokens: list[int], is_fp8: bool) -> float:
    """The largest difference. `folder` has the same weights in f32, so that hone rounds no activation either."""
    model.apply(disable_quantization)
    if is_fp8:
        # hone holds such a weight, times its scale, in F16.
        for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
            module.weight.data = module.weight.data.half().float()
    with torch.no_grad():
        theirs = model(torch.tensor([tokens])).logits.flatten()
    command = ["cargo", "run", "-q", "--release", "--example", "logits", str(folder.resolve()), "f32"]
    ours = subprocess.check_output(command, input=json.dumps([tokens]).encode(), cwd=Path(__file__).parent)
    return float((torch.frombuffer(bytearray(ours), dtype=torch.float32) - theirs).abs().max())


def perplexity(model: Any, tokenizer: Any, text: str) -> float:
    tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    leading, length, surprises = tokenizer("")["input_ids"], len(tokens) // WINDOWS, []
    for start in range(0, WINDOWS * length, length):
        window = torch.tensor(leading + tokens[start : start + length])
        with torch.no_grad():
            logits = model(window[None]).logits[0, len(window) // 2 - 1 : -1]
        surprises.append(torch.nn.functional.cross_entropy(logits, window[len(window) // 2 :], reduction="none"))
    return float(torch.cat(surprises).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--prune", default="--layers 27 --heads 6 --ffn 1280")
    parser.add_argument("--tokens", default="4096", help="to calibrate on")
    parser.add_argument("--hone", default="target/release/hone")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    held_out, text = args.work / "held-out.txt", args.text.read_text()[-2500:].strip()
    held_out.write_text(text)

    def hone(name: str, *words: object) -> Any:
        command = [args.hone, *map(str, words), "--overwrite", "--json", "-o", args.work / name]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["metrics"]

    fitted = ["--calibration", args.text, "--calibration-tokens", args.tokens, "--held-out", held_out]
    found = {"pruned": hone("pruned", "prune", args.model, *args.prune.split(), *fitted)}
    healing = ["--student", args.work / "pruned", "--data", held_out, "--steps", 2, "--validation-share", 0]
    hone("healed", "distill", args.model, *healing)
    found["healed"] = hone("copy", "export", args.work / "healed", "--held-out", held_out)
    found |= {name: hone(name, "export", args.model, "--scheme", name, *fitted) for name in ["w4a16", "w8a8", "fp8"]}
    failures = 0
    for name, metrics in found.items():
        model = AutoModelForCausalLM.from_pretrained(args.work / name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(args.work / name)
        ours, theirs = metrics["perplexity"]["after"], perplexity(model, tokenizer, text)
        hone("f32", "export", args.work / name, "--dtype", "f32", "--held-out", held_out)
        error = logit_error(model, args.work / "f32", tokenizer(text)["input_ids"][:128], name == "fp8")
        print(f"{name}: perplexity {ours:.4f} in hone, {theirs:.4f} there; logits within {error:.1e}", end="; ")
        print(f"KL {metrics['kl_divergence']['after']:.4f}", flush=True)
        tolerance = ROUNDED_TOLERANCE if name in ("w8a8", "fp8") else TOLERANCE
        failures += abs(ours / theirs - 1) > tolerance or error > LOGIT_TOLERANCE
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
