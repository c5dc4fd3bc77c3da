#!/usr/bin/env python3
"""Tune real models with hone's usual settings, and score them on rows that neither training nor validation saw.

DATA has the folders e2e_nlg and banking77, each with train.jsonl and test.jsonl, and dolly with train.jsonl.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu

from live_server import running

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MOST_WORDS = 12
Rows = list[dict[str, Any]]


@dataclass
class Bench:
    binary: str
    data: Path
    work: Path

    def rows(self, name: str) -> Rows:
        return [json.loads(line) for line in (self.data / name).read_text().splitlines()]

    def hone(self, *arguments: object) -> Any:
        return json.loads(subprocess.check_output([self.binary, *map(str, arguments), "--json"]))

    def tune(self, method: str, model: str, data: Path, *options: object) -> Path:
        report = self.hone("tune", method, model, "--data", data, *options, "-o", self.work / method)
        print(f"{method}: the run took {report['provenance']['seconds']:.0f} s")
        return self.work / method

    def replies(self, adapter: Path, prompts: list[str], **settings: object) -> list[Rows]:
        """The base's and the adapter's, from one server."""
        with (
            running(self.binary, CHAT_MODEL, "--adapter", f"tuned={adapter}") as server,
            ThreadPoolExecutor(32) as pool,
        ):

            def ask(model: str, at: int) -> Any:
                request = {"model": model, "messages": [{"role": "user", "content": prompts[at]}], "seed": at}
                return server.json("/v1/chat/completions", request | settings)["choices"][0]

            return [list(pool.map(ask, [model] * len(prompts), range(len(prompts)))) for model in [CHAT_MODEL, "tuned"]]


def sft(bench: Bench) -> list[float]:
    """BLEU against all references."""
    options = ["--prompt-field", "mr", "--response-field", "ref", "--steps", 80]
    adapter, test = (
        bench.tune("sft", CHAT_MODEL, bench.data / "e2e_nlg/train.jsonl", *options),
        bench.rows("e2e_nlg/test.jsonl"),
    )
    most = max(len(row["refs"]) for row in test)
    references = [[(row["refs"] + [None] * most)[at] for row in test] for at in range(most)]
    both = bench.replies(adapter, [row["mr"] for row in test], temperature=0, max_tokens=80)
    return [sacrebleu.corpus_bleu([own["message"]["content"] for own in replies], references).score for replies in both]


def classify(bench: Bench) -> list[float]:
    """Accuracy, then the share of texts at or above the suggested threshold, and the accuracy on those."""
    model = bench.tune("classify", ENCODER, bench.data / "banking77/train.jsonl", "--label-field", "category")
    results = bench.hone("classify", model, "--file", bench.data / "banking77/test.jsonl")["results"]
    right = np.array(
        [own["label"] == row["category"] for own, row in zip(results, bench.rows("banking77/test.jsonl"), strict=True)]
    )
    threshold = json.loads((model / "report.json").read_text())["metrics"]["abstain_threshold"]["after"]
    answered = np.array([own["score"] >= threshold for own in results])
    return [float(own.mean()) for own in [right, answered, right[answered]]]


def embed(bench: Bench) -> list[float]:
    """How often a test text's nearest training text has its label."""
    options = ["--label-field", "category", "--validation-share", 0.15, "--patience", 0]
    tuned = bench.tune("embed", ENCODER, bench.data / "banking77/train.jsonl", *options)
    files = ["banking77/train.jsonl", "banking77/test.jsonl"]
    known, asked = (np.array([row["category"] for row in bench.rows(file)]) for file in files)

    def accuracy(model: object) -> float:
        train, test = (
            np.array(bench.hone("embed", model, "--file", bench.data / file)["embeddings"]) for file in files
        )
        return float((known[(test @ train.T).argmax(1)] == asked).mean())

    return [accuracy(ENCODER), accuracy(tuned)]


def rewarded(method: str, steps: int) -> Callable[[Bench], list[float]]:
    def run(bench: Bench) -> list[float]:
        """The share of sampled replies that end within a few words."""
        prompts = sorted({row["instruction"] for row in bench.rows("dolly/train.jsonl") if not row["context"]})
        prompts = [prompt for prompt in prompts if len(prompt) < 100]
        test, data = prompts[::5][:200], bench.work / "prompts.json"
        data.write_text(json.dumps([{"prompt": prompt} for at, prompt in enumerate(prompts) if at % 5]))
        options = ["--reward", f"max-words:{MOST_WORDS}", "--max-tokens", 24, "--steps", steps]
        both = bench.replies(bench.tune(method, CHAT_MODEL, data, *options), test, temperature=1, max_tokens=24)

        def is_rewarded(own: dict[str, Any]) -> bool:
            return bool(own["finish_reason"] == "stop") and 0 < len(own["message"]["content"].split()) <= MOST_WORDS

        return [sum(map(is_rewarded, replies)) / len(test) for replies in both]

    return run


JOBS = {"sft": sft, "classify": classify, "embed": embed, "grpo": rewarded("grpo", 20), "ppo": rewarded("ppo", 20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="where the tuned models go")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--hone", default="target/release/hone")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    for name in args.only:
        figures = JOBS[name](Bench(args.hone, args.data, args.work))
        print(f"{name}: {', '.join(f'{figure:.4g}' for figure in figures)}. {JOBS[name].__doc__}", flush=True)


if __name__ == "__main__":
    main()
