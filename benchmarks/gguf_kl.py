#!/usr/bin/env python3
"""Score GGUF files against an unquantized one, with llama.cpp as the judge; one JSON line per file.

Needs `pip install llama-cpp-python`. The text is cut into 512-token windows, spread evenly over it, and the second
half of each is scored. Special tokens in the text are parsed, so chat transcripts work.

With --hone, each file is also run by hone, once for each type of KV cache named, and scored against the same reference.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from llama_cpp import Llama
from numpy.typing import NDArray

WINDOW = 512
Logits = NDArray[np.float32]


def load(path: str) -> Llama:
    threads = os.cpu_count()
    return Llama(path, n_ctx=WINDOW, logits_all=True, n_threads=threads, n_threads_batch=threads, verbose=False)


def log_probs(logits: Logits) -> Logits:
    scored: Logits = logits[WINDOW // 2 : WINDOW - 1].copy()
    scored -= scored.max(-1, keepdims=True)
    scored -= np.log(np.exp(scored).sum(-1, keepdims=True))
    return scored


def run_peer(model: Llama, windows: list[list[int]]) -> Iterator[Logits]:
    for window in windows:
        model.reset()
        model.eval(window)
        yield log_probs(model.scores)


def run_hone(path: str, kv_type: str, windows: list[list[int]], vocabulary: int) -> Iterator[Logits]:
    manifest = Path(__file__).resolve().parent.parent / "Cargo.toml"
    command = [
        "cargo",
        "run",
        "-q",
        "--release",
        "--manifest-path",
        str(manifest),
        "--example",
        "logits",
        path,
        kv_type,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as hone:
        assert hone.stdin and hone.stdout
        hone.stdin.write(json.dumps(windows).encode())
        hone.stdin.close()
        for _ in windows:
            yield log_probs(np.frombuffer(hone.stdout.read(4 * WINDOW * vocabulary), "<f4").reshape(WINDOW, vocabulary))


def report(path: str, engine: str, windows: list[list[int]], truth: list[Logits], found: Iterable[Logits]) -> None:
    kl, surprise, same = [], [], []
    for window, p, q in zip(windows, truth, found, strict=True):
        kl.append((np.exp(p) * (p - q)).sum(-1).mean())
        surprise.append(-q[np.arange(len(q)), window[WINDOW // 2 + 1 :]].mean())
        same.append((p.argmax(-1) == q.argmax(-1)).mean())
    scores = {
        "file": Path(path).name,
        "engine": engine,
        "bytes": os.path.getsize(path),
        "kl": round(float(np.mean(kl)), 6),
        "kl_error": round(float(np.std(kl, ddof=1) / np.sqrt(len(kl))), 6),
        "perplexity": round(float(np.exp(np.mean(surprise))), 3),
        "same_top_token": round(float(np.mean(same)), 4),
    }
    print(json.dumps(scores), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("reference")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--hone", nargs="+", choices=["f32", "f16", "q8"], default=[], metavar="KV_TYPE")
    args = parser.parse_args()
    reference = load(args.reference)
    tokens = reference.tokenize(Path(args.text).read_bytes(), add_bos=False, special=True)
    starts = np.linspace(0, len(tokens) - WINDOW, args.windows).astype(int)
    windows = [tokens[start : start + WINDOW] for start in starts]
    truth = list(run_peer(reference, windows))
    for path in args.candidates:
        report(path, "llama.cpp", windows, truth, run_peer(load(path), windows))
        for kv_type in args.hone:
            report(
                path, f"hone, {kv_type} cache", windows, truth, run_hone(path, kv_type, windows, reference.n_vocab())
            )


if __name__ == "__main__":
    main()
