#!/usr/bin/env python3
"""Score GGUF files against an unquantized one, with llama.cpp as the judge; one JSON line per file.

Needs `pip install llama-cpp-python`. The text is cut into 512-token windows, spread evenly over it, and the second
half of each is scored. Special tokens in the text are parsed, so chat transcripts work.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from llama_cpp import Llama
from numpy.typing import NDArray

WINDOW = 512


def load(path: str) -> Llama:
    threads = os.cpu_count()
    return Llama(path, n_ctx=WINDOW, logits_all=True, n_threads=threads, n_threads_batch=threads, verbose=False)


def log_probs(model: Llama, window: list[int]) -> NDArray[np.float32]:
    model.reset()
    model.eval(window)
    logits: NDArray[np.float32] = model.scores[WINDOW // 2 : WINDOW - 1].copy()
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("reference")
    parser.add_argument("candidates", nargs="+")
    parser.add_argument("--windows", type=int, default=24)
    args = parser.parse_args()
    reference = load(args.reference)
    tokens = reference.tokenize(Path(args.text).read_bytes(), add_bos=False, special=True)
    starts = np.linspace(0, len(tokens) - WINDOW, args.windows).astype(int)
    windows = [tokens[start : start + WINDOW] for start in starts]
    truth = [log_probs(reference, window) for window in windows]
    for path in args.candidates:
        model, kl, surprise, same = load(path), [], [], []
        for window, p in zip(windows, truth, strict=True):
            q = log_probs(model, window)
            kl.append((np.exp(p) * (p - q)).sum(-1).mean())
            surprise.append(-q[np.arange(len(q)), window[WINDOW // 2 + 1 :]].mean())
            same.append((p.argmax(-1) == q.argmax(-1)).mean())
        scores = {
            "file": Path(path).name,
            "bytes": os.path.getsize(path),
            "kl": round(float(np.mean(kl)), 5),
            "kl_error": round(float(np.std(kl, ddof=1) / np.sqrt(len(kl))), 5),
            "perplexity": round(float(np.exp(np.mean(surprise))), 3),
            "same_top_token": round(float(np.mean(same)), 4),
        }
        print(json.dumps(scores), flush=True)


if __name__ == "__main__":
    main()
