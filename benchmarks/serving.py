#!/usr/bin/env python3
"""Time what happens around the kernels: HTTP and sampling, speculation, and a shortage of cores.

Each comparison takes turns between its sides, and gives the median of the rounds.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from live_server import running

ROOT = Path(__file__).resolve().parent.parent
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": 1}
CODE = '''def summarize(orders, tax_rate):
    """Return the number of orders, their total and the largest of them."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] * (1 + tax_rate)
        count += 1
        total += amount
        if largest is None or amount > largest:
            largest = amount
    return {"count": count, "total": round(total, 2), "largest": largest}
'''
EDIT = f"Rename the variable `amount` to `cost` in this function, and give the whole function back.\n\n{CODE}"
STORY = "Write a story about a lighthouse keeper who finds a map."


class Stream(NamedTuple):
    """The seconds at which each piece of text came, counted from the request."""

    times: list[float]
    text: str
    usage: dict[str, Any]

    def decode_rate(self) -> float:
        return float(self.usage["completion_tokens"] - 1) / (self.times[-1] - self.times[0])


@contextmanager
def server(args: argparse.Namespace, *options: str) -> Iterator[str]:
    with running(args.hone, args.gguf, *options) as live:
        yield f"{live.url}/v1"


def stream(url: str, **fields: Any) -> Stream:
    route = "/chat/completions" if "messages" in fields else "/completions"
    body = json.dumps({"stream": True, "stream_options": {"include_usage": True}, **fields}).encode()
    started, times, events = time.perf_counter(), [], []
    with urllib.request.urlopen(url + route, body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - started)
                events.append(line[6:])
    *chunks, last = map(json.loads, events)
    choices = [chunk["choices"][0] for chunk in chunks]
    texts = [choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices]
    return Stream(times[1 if "messages" in fields else 0 :], "".join(texts), last["usage"])


def bench(args: argparse.Namespace, workload: str, *options: str) -> float:
    command = [args.hone, "bench", args.gguf, "--json", "--repeats", "1", "--only", workload, *options]
    return float(
        json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tokens_per_second"][workload]
    )


def medians(args: argparse.Namespace, *sides: Callable[[], float]) -> list[float]:
    rounds = [[side() for side in sides] for _ in range(args.rounds)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def http(args: argparse.Namespace) -> None:
    """The server, with sampling and streaming, beside `hone bench`. Speculation and the prefix cache are off."""

    def complete(url: str, prompt: int, reply: int) -> Stream:
        tokens = [random.randrange(100, 20000) for _ in range(prompt)]
        return stream(url, prompt=tokens, max_tokens=reply, ignore_eos=True, **SAMPLING)

    def many(url: str) -> float:
        # Prompts of one token grow to twice the workload's depth, so the mean depth is the same.
        started = time.perf_counter()
        with ThreadPoolExecutor(16) as clients:
            replies = list(clients.map(lambda _: complete(url, 1, 512), range(16)))
        return float(sum(reply.usage["completion_tokens"] for reply in replies)) / (time.perf_counter() - started)

    with server(args, "--no-speculation", "--no-prefix-cache") as url:
        workloads: dict[str, Callable[[], float]] = {
            "prefill_512": lambda: 512 / complete(url, 512, 1).times[0],
            "decode": lambda: 64 / complete(url, 1, 64).times[-1],
            "decode_16_streams": lambda: many(url),
        }
        for name, served in workloads.items():
            bare, through_http = medians(args, partial(bench, args, name), served)
            print(f"{name:<18} bench {bare:7.1f}   HTTP {through_http:7.1f}   {through_http / bare:.2f}×", flush=True)


def speculation(args: argparse.Namespace) -> None:
    """Decode speed with speculation beside without, on an edit, a story, and noise that cannot be guessed."""
    tasks: dict[str, dict[str, Any]] = {
        "copy and edit": {"messages": [{"role": "user", "content": EDIT}], "temperature": 0, "max_tokens": 200},
        "story": {"messages": [{"role": "user", "content": STORY}], "temperature": 0, "max_tokens": 96},
        "noise": {"prompt": EDIT, "temperature": 5, "top_k": 1000, "seed": 1, "max_tokens": 96, "ignore_eos": True},
    }
    modes = {"off": ["--no-speculation"], "lookup": []} | ({"draft": ["--draft", args.draft]} if args.draft else {})
    for task, fields in tasks.items():
        if args.task not in (None, task):
            continue
        with ExitStack() as stack:
            urls = [stack.enter_context(server(args, *options)) for options in modes.values()]
            rounds = [[stream(url, **fields) for url in urls] for _ in range(args.rounds)]
        if len({reply.text for replies in rounds for reply in replies}) != 1:
            sys.exit(f"speculation changed the reply to the {task} task")
        for index, mode in enumerate(modes):
            rate = statistics.median(replies[index].decode_rate() for replies in rounds)
            gain = statistics.median(replies[index].decode_rate() / replies[0].decode_rate() for replies in rounds)
            details = [replies[index].usage["completion_tokens_details"] for replies in rounds]
            right, wrong = (sum(d[f"{kind}_prediction_tokens"] for d in details) for kind in ("accepted", "rejected"))
            print(
                f"{task:<14}{mode:<7}{rate:6.1f} tokens/s {gain:5.2f}×   {right} of {right + wrong} guesses", flush=True
            )


def crowded(args: argparse.Namespace) -> None:
    """With more threads than cores, and with a busy process on every core, which leaves hone half of the machine."""
    cores = os.cpu_count() or 1

    def beside_busy_processes(workload: str) -> float:
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
        try:
            return bench(args, workload)
        finally:
            for rival in rivals:
                rival.kill()
                rival.wait()

    for name in ("prefill_512", "decode"):
        many = [partial(bench, args, name, "--threads", str(factor * cores)) for factor in (2, 8)]
        alone, *others = medians(args, partial(bench, args, name), *many, partial(beside_busy_processes, name))
        labels = (f"{2 * cores} threads", f"{8 * cores} threads", "busy cores")
        shares = "   ".join(f"{label} {other / alone:.2f}×" for label, other in zip(labels, others, strict=True))
        print(f"{name:<12}{alone:7.1f} tokens/s   {shares}", flush=True)


def main() -> None:
    comparisons = {comparison.__name__: comparison for comparison in (http, speculation, crowded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("gguf")
    parser.add_argument("--draft", help="a draft model to time as well, for speculation")
    parser.add_argument("--task", choices=["copy and edit", "story", "noise"], help="only this one, for speculation")
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if (args.draft or args.task) and args.comparison != "speculation":
        parser.error("--draft and --task are only for speculation")
    comparisons[args.comparison](args)


if __name__ == "__main__":
    main()
