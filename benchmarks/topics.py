#!/usr/bin/env python3
"""The topic rail on CLINC150, in hone and in NeMo Guardrails' embeddings-only mode, from one folder.

DATA has `train.jsonl` and `test.jsonl`, with `text` and `intent`; `oos` is out of scope. A fifth of the training rows
is kept out of the examples to pick the threshold, so the test rows choose nothing. Both sides are timed on whole
requests, taking turns: hone over HTTP, and NeMo within this process.

Needs `pip install nemoguardrails sentence-transformers`.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from nemoguardrails import LLMRails, RailsConfig

from live_server import running
from serving import ROOT

REFUSAL = "That is outside what I can help with."
CONFIG = """\
models:
  - type: embeddings
    engine: SentenceTransformers
    model: sentence-transformers/all-MiniLM-L6-v2
rails:
  dialog:
    user_messages:
      embeddings_only: true
      embeddings_only_similarity_threshold: {threshold}
      embeddings_only_fallback_intent: off topic
      embeddings_only_center_pull: {pull}
"""
Row = dict[str, str]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_flows(folder: Path, rows: list[Row]) -> None:
    """Every intent has a fixed reply, so that neither side needs a language model."""
    examples = defaultdict(list)
    for row in rows:
        examples["ask " + row["intent"].replace("_", " ")].append(row["text"].replace('"', "'"))
    blocks = [f'define bot refuse off topic\n  "{REFUSAL}"\n\ndefine flow\n  user off topic\n  bot refuse off topic\n']
    for intent, texts in examples.items():
        blocks.append(f"define user {intent}\n" + "".join(f'  "{text}"\n' for text in texts))
        blocks.append(f'define bot answer {intent}\n  "On {intent}."\n')
        blocks.append(f"define flow\n  user {intent}\n  bot answer {intent}\n")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "topics.co").write_text("\n".join(blocks))


def onnx_model(folder: Path) -> str:
    """The same weights in f32, laid out as FastEmbed wants them."""
    snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"], local_dir=folder)
    shutil.copy(folder / "onnx/model.onnx", folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--engine", default="FastEmbed", choices=["FastEmbed", "SentenceTransformers"])
    parser.add_argument("--pull", default=2.0, type=float, help="0 scores as NeMo does, which ignores this setting")
    parser.add_argument("--timed", type=int, default=300, help="how many test rows both sides answer")
    args = parser.parse_args()
    folder, train, test = args.work / "rails", read(args.data / "train.jsonl"), read(args.data / "test.jsonl")

    def rails_test(rows: list[Row], threshold: float) -> Any:
        (folder / "config.yml").write_text(CONFIG.format(pull=args.pull, threshold=threshold))
        (args.work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        command = [args.hone, "rails", "test", folder, "--data", args.work / "rows.jsonl", "--json"]
        done = subprocess.run([*command, "--label-field", "intent", "--block-value", "oos"], stdout=subprocess.PIPE)
        return json.loads(done.stdout)

    write_flows(folder, [row for at, row in enumerate(train) if at % 5 and row["intent"] != "oos"])
    picked = rails_test([row for at, row in enumerate(train) if not at % 5 or row["intent"] == "oos"], 0.5)
    threshold = picked["thresholds"][0]["suggested"]
    write_flows(folder, [row for row in train if row["intent"] != "oos"])
    report = rails_test(test, threshold)
    print(f"At {threshold}, picked on training rows:", report["rails"][0])
    print("Picked on other folds of the test rows:", report["thresholds"][0])

    config = RailsConfig.from_path(str(folder))
    if args.engine == "FastEmbed":
        config.models[0].engine = args.engine
        config.models[0].parameters = {"specific_model_path": onnx_model(args.work / "onnx")}
    started = time.perf_counter()
    peer, loop = LLMRails(config), asyncio.new_event_loop()
    loop.run_until_complete(peer.generate_async(messages=[{"role": "user", "content": "hello"}]))
    print(f"NeMo is ready in {time.perf_counter() - started:.1f} s")
    started = time.perf_counter()
    with running(args.hone, "HuggingFaceTB/SmolLM2-135M-Instruct", "--rails", folder) as server:
        server.json("/health")
        print(f"hone is ready in {time.perf_counter() - started:.1f} s")
        sides: dict[str, Callable[[list[Row]], Any]] = {
            "hone": lambda chat: server.json("/v1/chat/completions", {"messages": chat})["choices"][0]["message"],
            "NeMo": lambda chat: loop.run_until_complete(peer.generate_async(messages=chat)),
        }
        rows, seconds, replies = test[:: len(test) // args.timed], defaultdict(list), defaultdict(list)
        for start in range(0, len(rows), 50):
            for name, ask in sides.items():
                for row in rows[start : start + 50]:
                    started = time.perf_counter()
                    replies[name].append(ask([{"role": "user", "content": row["text"]}])["content"])
                    seconds[name].append(time.perf_counter() - started)
        print(f"hone's language model read {server.metric('vllm:prompt_tokens_total'):.0f} tokens")
    for name, times in seconds.items():
        p50, p95 = (1e3 * statistics.quantiles(times, n=20)[at] for at in [9, 18])
        print(f"{name}: p50 {p50:.1f} ms, p95 {p95:.1f} ms")
    pairs = list(zip(replies["hone"], replies["NeMo"], strict=True))
    same_verdicts = sum((ours == REFUSAL) == (theirs == REFUSAL) for ours, theirs in pairs)
    print(f"Of {len(rows)}, {same_verdicts} have the same verdict and {sum(a == b for a, b in pairs)} the same reply")


if __name__ == "__main__":
    main()
