#!/usr/bin/env python3
"""Trains a U-Net on MNIST, and plots how well it draws against the steps of each sampler and against guidance.

Needs `pip install matplotlib pillow scikit-learn`. The classifier is a support-vector machine from scikit-learn.
"""

import argparse
import gzip
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.svm import SVC

ROOT = Path(__file__).resolve().parent.parent
SAMPLERS, GUIDANCES = ["ddpm", "ddim", "euler", "dpm++"], [1, 1.5, 2, 3, 5, 8]
STEPS: list[float] = [1, 2, 3, 5, 10, 20]
HELD_OUT = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="a folder with images-idx3-ubyte.gz and labels-idx1-ubyte.gz")
    parser.add_argument("work", type=Path)
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--samples", type=int, default=20, help="of each digit, for each point of a plot")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    model, started = args.work / "digits", time.monotonic()

    def hone(*words: object) -> Any:
        return json.loads(subprocess.check_output([args.hone, *map(str, words), "--json"]))

    def read(name: str, header: int) -> Any:
        return np.frombuffer(gzip.decompress((args.mnist / name).read_bytes())[header:], np.uint8)

    hone("tune", "diffusion", ROOT / "examples/digits/config.json", "--data", args.mnist, "-o", model)
    print(f"Trained in {time.monotonic() - started:.0f} s")
    images, labels = read("images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255, read("labels-idx1-ubyte.gz", 8)
    classifier = SVC(C=10).fit(images[:-HELD_OUT], labels[:-HELD_OUT])
    print(f"The classifier reads {classifier.score(images[-HELD_OUT:], labels[-HELD_OUT:]):.1%} of unseen digits")

    def folder_of(samples: int, *options: object) -> Path:
        return Path(args.work, "_".join(map(str, ["drawn", samples, *options])))

    def keeps_watermark(image: Path) -> bool:
        Image.open(image).save(jpeg := args.work / "compressed.jpg", quality=80)
        return bool(hone("inspect", jpeg)["watermark"])

    def score(samples: int, *options: object) -> tuple[float, float]:
        folder = folder_of(samples, *options)
        features = ["--reference", args.mnist, "--training", args.mnist, "--features", "pixels"]
        found = hone("eval", "images", model, "--samples", samples, "--save", folder, "-o", folder, *features, *options)
        drawn = [np.asarray(Image.open(own)).flatten() / 255 for own in sorted(folder.glob("*.png"))]
        share = classifier.score(drawn, np.arange(10).repeat(samples))
        print(*options, f"{share:.1%} right, FID {found['fid']:.2f}, copies {found['copy_share']:.1%}", flush=True)
        return 100 * share, found["fid"]

    score(50)
    kept = [keeps_watermark(own) for own in folder_of(50).glob("*.png")]
    print(f"{sum(kept)} of {len(kept)} keep their watermark as JPEG at quality 80", flush=True)
    figure, axes = plt.subplots(2, 2, figsize=(9, 6), sharex="col", layout="constrained")
    curves = [(0, way, STEPS, [["--sampler", way, "--steps", own] for own in STEPS]) for way in SAMPLERS]
    curves.append((1, "dpm++", GUIDANCES, [["--sampler", "dpm++", "--steps", 10, "--guidance", g] for g in GUIDANCES]))
    for column, name, values, runs in curves:
        for row, scores in enumerate(zip(*(score(args.samples, *own) for own in runs), strict=True)):
            axes[row, column].plot(values, scores, marker="o", label=name, color=f"C{SAMPLERS.index(name)}")
    axes[0, 0].set(ylabel="Read correctly, %")
    axes[0, 0].legend()
    axes[1, 0].set(ylabel="FID on pixels", xlabel="Steps, at guidance 2", xscale="log")
    axes[1, 0].set_xticks(STEPS, map(str, STEPS))
    axes[1, 1].set(xlabel="Guidance, in 10 steps of dpm++")
    figure.savefig(args.work / "digits.png", dpi=90)


if __name__ == "__main__":
    main()
