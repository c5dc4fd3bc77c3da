#!/usr/bin/env python3
"""Write the Rust tests' fixtures: what `transformers` gives for the test models, and how `gguf` decodes blocks.

Needs `pip install gguf torch transformers`, and cargo.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "the cat and another ran in there",
    "  It's 1234567, WE'LL say:\n\n\tcafé  日本語 🙂👍🏽 x=a[-1]**2;\r\n end   ",
]
CONVERSATION = [
    {"role": "system", "content": "Answer in full sentences."},
    {"role": "user", "content": " What is 12 + 34? "},
    {"role": "assistant", "content": "It is 46."},
    {"role": "user", "content": "Why do cats purr, and why is the sky blue?"},
]
BLOCK_TYPES = ["Q8_0", "Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
GREEDY_TOKENS = 48
# Past the engine's first attention span of 256 positions.
POSITIONS = 300


def describe(source: str, position_step: int, token_step: int) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    rendered = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)
    chat = tokenizer.encode(rendered, add_special_tokens=False)
    with torch.no_grad():
        greedy = model.generate(torch.tensor([chat]), do_sample=False, max_new_tokens=GREEDY_TOKENS)[0].tolist()
        tokens = (greedy + tokenizer.encode(" ".join(TEXTS * 20)))[:POSITIONS]
        logits = model(torch.tensor([tokens])).logits[0, ::position_step, ::token_step]
    return {
        "texts": [{"text": text, "ids": tokenizer.encode(text)} for text in TEXTS],
        "conversation": CONVERSATION,
        "chat_ids": chat,
        "greedy_ids": greedy[len(chat) :],
        "greedy_text": tokenizer.decode(greedy[len(chat) :], skip_special_tokens=True),
        "tokens": tokens,
        "position_step": position_step,
        "token_step": token_step,
        "logits": [[round(logit, 5) for logit in row] for row in logits.tolist()],
    }


def decoded_blocks(name: str) -> dict[str, Any]:
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(1)
    while True:
        stored = random.integers(0, 256, gguf.GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
        values = gguf.dequantize(stored, kind)
        if np.isfinite(values).all():
            return {"bytes": stored.tolist(), "value_bits": values.view(np.uint32).tolist()}


def write(name: str, fixture: dict[str, Any]) -> None:
    fields = [f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in fixture.items()]
    (ROOT / f"crates/hone-testkit/fixtures/{name}.json").write_text("{\n" + ",\n".join(fields) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-logit", action="store_true", help="keep all of the real model's; too large to commit")
    args = parser.parse_args()
    write("blocks", {name: decoded_blocks(name) for name in BLOCK_TYPES})
    with tempfile.TemporaryDirectory() as folder:
        command = ["cargo", "run", "--release", "--example", "tiny_models", folder]
        subprocess.run(command, cwd=ROOT, check=True)
        for model in sorted(Path(folder).iterdir()):
            write(model.name, describe(str(model), 23, 7))
    write("real", describe(REAL_MODEL, *((1, 1) if args.every_logit else (13, 499))))


if __name__ == "__main__":
    main()
