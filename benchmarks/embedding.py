#!/usr/bin/env python3
"""Embed the `text` of each row of a JSONL file with hone and with sentence-transformers, taking turns.

Needs `pip install sentence-transformers`. hone's time is that of the whole command, with loading and writing; the
peer's is that of `encode` alone, at the best of three batch sizes.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from serving import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in args.texts.read_text().splitlines()]
    peer, vectors = SentenceTransformer(args.model, device="cpu"), {}

    def run_peer(batch_size: int) -> float:
        started = time.perf_counter()
        vectors["peer"] = peer.encode(texts, batch_size=batch_size)
        return time.perf_counter() - started

    def run_hone(name: str, *options: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            output, started = Path(folder, "vectors.npy"), time.perf_counter()
            command = [args.hone, "embed", args.model, "--file", args.texts, "-o", output, *options]
            subprocess.run(command, check=True, capture_output=True)
            seconds, vectors[name] = time.perf_counter() - started, np.load(output)
        return seconds

    best = min([32, 64, 128], key=run_peer)
    rounds = [(run_peer(best), run_hone("float"), run_hone("8 bits", "--int8")) for _ in range(args.rounds)]
    theirs, *ours = (len(texts) / statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    print(f"sentence-transformers, batches of {best}: {theirs:.0f} texts/s")
    for name, rate in zip(["float", "8 bits"], ours, strict=True):
        a, b = (
            v / np.linalg.norm(v, axis=1, keepdims=True)
            for v in [vectors[name].astype(float), vectors["peer"].astype(float)]
        )
        cosines = (a * b).sum(axis=1)
        print(f"hone, {name}: {rate:.0f} texts/s, {rate / theirs:.2f}x")
        print(f"  cosine {cosines.mean():.6f} on average, and at least {cosines.min():.6f}")


if __name__ == "__main__":
    main()
