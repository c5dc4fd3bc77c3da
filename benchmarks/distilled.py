#!/usr/bin/env python3
"""Score a classifier and its student on labelled rows, and time the whole of `hone classify` for each in turns."""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

from curation import HONE, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher")
    parser.add_argument("student")
    parser.add_argument("rows", type=Path)
    parser.add_argument("--label-field", default="category")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    labels = [row[args.label_field] for row in rows(args.rows)]

    def classify(model: str) -> tuple[float, float]:
        started = time.perf_counter()
        printed = subprocess.check_output([HONE, "classify", model, "--file", args.rows, "--json"])
        seconds, results = time.perf_counter() - started, json.loads(printed)["results"]
        return statistics.mean(own["label"] == label for own, label in zip(results, labels, strict=True)), seconds

    runs = [(*classify(args.teacher), *classify(args.student)) for _ in range(args.rounds)]
    before, slow, after, fast = map(statistics.median, zip(*runs, strict=True))
    print(f"{len(labels)} rows: accuracy {before:.2%} and {after:.2%}, which is {after / before:.1%} of it")
    print(f"{slow:.1f} s and {fast:.1f} s: {slow / fast:.2f}x as fast")


if __name__ == "__main__":
    main()
