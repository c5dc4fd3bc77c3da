#!/usr/bin/env python3
"""Measure `hone data curate`. DATA has wikitext2/wiki.valid.raw and dolly/train.jsonl.

datatrove:  speed on one core and verdicts beside datatrove's; needs `pip install 'datatrove[processing]' spacy orjson`
planted:    how many planted near-duplicates are found, and how many distinct documents dropped
scale:      time and memory on generated corpora under a cap, and whether threads or a kill change the output
"""

import argparse
import hashlib
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from damaged_corpus import damaged_corpus, documents, sentences

ROOT = Path(__file__).resolve().parent.parent
HONE = os.environ.get("HONE", str(ROOT / "target/release/hone"))
CAP_BYTES = 10**9


def write(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": str(at), "text": text}) + "\n" for at, text in enumerate(texts))
    return path


def rows(*paths: Path) -> Iterator[Any]:
    return (json.loads(line) for path in paths for line in path.read_bytes().splitlines())


def curate(corpus: Path, *options: str) -> dict[int, str]:
    """The reason for each dropped row."""
    output = corpus.with_name("kept.jsonl")
    subprocess.run([HONE, "data", "curate", corpus, "-o", output, *options], check=True, capture_output=True)
    return {row["number"] - 1: row["reason"] for row in rows(Path(f"{output}.dropped.jsonl"))}


def run_datatrove(corpus: Path, work: Path, seed: int) -> dict[int, str]:
    """FineWeb's order of filters, and then the four stages of MinHash, all in this process."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import filters
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    shutil.rmtree(work, ignore_errors=True)
    config = minhash.MinhashConfig(seed=seed)

    def at(name: str) -> str:
        return str(work / name)

    def writer(name: str) -> Any:
        return JsonlWriter(at(name), compression=None)

    screens = [
        filters.GopherRepetitionFilter(exclusion_writer=writer("dropped/repetition")),
        filters.GopherQualityFilter(exclusion_writer=writer("dropped/quality")),
        filters.C4QualityFilter(exclusion_writer=writer("dropped/c4"), filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(exclusion_writer=writer("dropped/fineweb")),
    ]
    read = JsonlReader(str(corpus.parent), glob_pattern=corpus.name, recursive=False)
    removal = minhash.MinhashDedupFilter(at("removed"), exclusion_writer=writer("dropped/minhash"))
    stages = [
        ([read, *screens, writer("passed"), minhash.MinhashDedupSignature(at("signatures"), config)], 1),
        ([minhash.MinhashDedupBuckets(at("signatures"), at("buckets"), config=config, lines_to_buffer=-1)], 14),
        ([minhash.MinhashDedupCluster(at("buckets"), at("removed"), config)], 1),
        ([JsonlReader(at("passed")), removal, writer("kept")], 1),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=at(f"logs/{number}")).run()
    dropped = rows(*work.glob("dropped/*/*.jsonl"))
    return {int(row["id"]): row["metadata"].get("filter_reason", "duplicate") for row in dropped}


def beside_datatrove(args: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    texts = damaged_corpus(args.data, copies=60, seed=args.seed)
    corpus = write(args.work / "corpus.jsonl", texts)
    # With no least similarity a shared band is enough, as it is there.
    settings = "--only gopher,c4,fineweb,minhash --bands 14 --band-size 8 --similarity 0 --threads 1".split()
    verdicts, seconds = [], []
    for turn in range(args.rounds):
        started = time.perf_counter()
        verdicts.append(run_datatrove(corpus, args.work / "datatrove", seed=1 + turn))
        middle = time.perf_counter()
        ours = curate(corpus, *settings)
        seconds.append((middle - started, time.perf_counter() - middle))
    (slow, fast), megabytes = map(statistics.median, zip(*seconds, strict=True)), corpus.stat().st_size / 1e6

    def agreement(a: dict[int, str], b: dict[int, str]) -> float:
        return 1 - len(a.keys() ^ b.keys()) / len(texts)

    theirs = verdicts[0]
    print(f"{len(texts)} documents, {megabytes:.1f} MB; datatrove drops {len(theirs)} and hone {len(ours)}")
    print(f"datatrove {megabytes / slow:.2f} MB/s, hone {megabytes / fast:.1f} MB/s: {slow / fast:.0f}x")
    print(f"the same verdict on {agreement(ours, theirs):.2%}")
    print(
        *(f"datatrove agrees with itself under another seed on {agreement(own, theirs):.2%}" for own in verdicts[1:2])
    )
    for name, dropped in [("datatrove", theirs), ("hone", ours)]:
        print(f"{name} has {len(set(dropped.values()))} reasons:", dict(Counter(dropped.values()).most_common()))
    print("differences:", Counter((theirs.get(at), ours.get(at)) for at in theirs.keys() ^ ours.keys()).most_common())


def shingles(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return {tuple(words[at : at + 5]) for at in range(max(1, len(words) - 4))}


def jaccard(a: set[tuple[str, ...]], b: set[tuple[str, ...]]) -> float:
    return len(a & b) / len(a | b)


def planted(args: argparse.Namespace) -> None:
    rng, texts, seen = random.Random(args.seed), list[str](), defaultdict[tuple[str, ...], list[int]](list)
    sets: list[set[tuple[str, ...]]] = []
    # A document is distinct if no earlier one reaches a Jaccard of 0.7 with it.
    for text in documents(args.data):
        own = shingles(text)
        if all(jaccard(own, sets[other]) < 0.7 for other in {at for shingle in own for at in seen[shingle]}):
            for shingle in own:
                seen[shingle].append(len(texts))
            texts.append(text)
            sets.append(own)
    distinct, similarities, vocabulary = len(texts), [], " ".join(texts).split()
    for text, own in list(zip(texts, sets, strict=True)):
        words, aim, copy = text.split(), rng.uniform(0.85, 0.95), ""
        while True:
            at = rng.randrange(len(words))
            words[at : at + rng.randint(0, 2)] = rng.choices(vocabulary, k=rng.randint(0, 2))
            if jaccard(own, shingles(" ".join(words))) < aim:
                break
            copy = " ".join(words)
        if copy and shingles(copy) != own:
            texts.append(copy)
            similarities.append(jaccard(own, shingles(copy)))
    dropped = curate(write(args.work / "planted.jsonl", texts), "--only", "dedup")
    for low, high in [(0.85, 1), (0.85, 0.87)]:
        found = [distinct + at in dropped for at, own in enumerate(similarities) if low <= own < high]
        print(f"Jaccard {low} to {high}: {sum(found)} of {len(found)} found, {statistics.mean(found):.2%}")
    print(f"{sum(at < distinct for at in dropped)} of {distinct} distinct documents dropped")


def generated(data: Path, size: float, seed: int) -> Iterator[str]:
    """Pages of real sentences at random. A tenth repeat a recent one, half of those with a change."""
    rng, recent = random.Random(seed), [""] * 1000
    pool = [own for text in documents(data) for own in sentences(text) if 40 < len(own) < 300 and "\n" not in own]
    while size > 0:
        text = rng.choice(recent) + rng.choice(["", " Share this page."])
        if rng.random() > 0.1 or len(text) < 100:
            text = "\n".join(" ".join(rng.sample(pool, 4)) for _ in range(rng.randint(1, 8)))
        recent[rng.randrange(len(recent))], size = text, size - len(text) - 30
        yield text


def scale(args: argparse.Namespace) -> None:
    output = args.work / "kept.jsonl"

    def run(corpus: Path, name: str, *options: str, killed_after: float | None = None) -> float:
        command = ["prlimit", f"--data={CAP_BYTES}", HONE, "data", "curate", str(corpus), "-o", str(output), *options]
        if killed_after:
            killed = subprocess.run(["timeout", "-s", "KILL", str(killed_after), *command], capture_output=True)
            assert killed.returncode != 0, "it ended before the kill"
        started, job = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
        seconds, report = time.perf_counter() - started, json.loads(Path(f"{output}.report.json").read_text())
        assert status == 0 and report["rows_in"] == report["rows_kept"] + report["rows_dropped"]
        with open(f"{output}.dropped.jsonl", "rb") as side:
            hashes = report["provenance"]["output"]["sha256"][:12], hashlib.file_digest(side, "sha256").hexdigest()[:12]
        print(f"{name}: {seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB, {report['rows_in']} rows", *hashes)
        output.unlink()
        return seconds

    small = write(args.work / "generated.jsonl", generated(args.data, 0.5e9, args.seed))
    seconds = run(small, "500 MB")
    run(small, "on one thread", "--threads", "1")
    run(small, "on seven", "--threads", "7")
    run(small, "after a kill", killed_after=seconds / 2)
    large = write(small, generated(args.data, 5e9, args.seed))
    print(f"{run(large, '5 GB') / seconds:.1f} times as long")
    large.unlink()


def main() -> None:
    measures = {"datatrove": beside_datatrove, "planted": planted, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    measures[args.measure](args)


if __name__ == "__main__":
    main()
