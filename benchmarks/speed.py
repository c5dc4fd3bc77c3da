#!/usr/bin/env python3
"""Time hone and llama.cpp on the same GGUF file and threads, taking turns, and print the ratios.

Needs `pip install llama-cpp-python`, which compiles llama.cpp for this CPU. Each figure is the median of the
rounds, and llama.cpp's is the better of flash attention on and off.
"""

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp


class Workload(NamedTuple):
    """With no decode steps, the prompt is timed."""

    sequences: int
    depth: int
    steps: int


WORKLOADS = {
    "prefill_512": Workload(1, 512, 0),
    "prefill_4096": Workload(1, 4096, 0),
    "decode": Workload(1, 1, 64),
    "decode_at_4096": Workload(1, 4096, 16),
    "decode_16_streams": Workload(16, 256, 8),
}
CHUNK = 512
# llama.cpp keeps only a pointer to this.
SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


class PeerRun:
    """A llama.cpp context that is ready to be timed on one workload, any number of times."""

    def __init__(self, model: Any, workload: Workload, flash_attention: bool, threads: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = workload.sequences * (workload.depth + workload.steps + 256)
        params.n_seq_max = workload.sequences
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        self.workload = workload
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.context = llama_cpp.llama_init_from_model(model, params)
        self.batch = llama_cpp.llama_batch_init(CHUNK, 0, 1)
        # This also touches every weight before anything is timed.
        self.prefill(workload.depth if workload.steps else 8)

    def feed(self, rows: list[tuple[int, int, bool]]) -> None:
        """Runs one step of random tokens, given as (sequence, position, wants logits)."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (sequence, position, logits) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = random.randrange(self.vocabulary), position, logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := llama_cpp.llama_decode(self.context, batch):
            sys.exit(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.context)

    def prefill(self, depth: int) -> None:
        for sequence in range(self.workload.sequences):
            for start in range(0, depth, CHUNK):
                self.feed([(sequence, at, at == depth - 1) for at in range(start, min(depth, start + CHUNK))])

    def tokens_per_second(self) -> float:
        sequences, depth, steps = self.workload
        memory = llama_cpp.llama_get_memory(self.context)
        for sequence in range(sequences):
            llama_cpp.llama_memory_seq_rm(memory, sequence, depth if steps else 0, -1)
        started = time.perf_counter()
        if not steps:
            self.prefill(depth)
        for step in range(steps):
            self.feed([(sequence, depth + step, True) for sequence in range(sequences)])
        return sequences * (steps or depth) / (time.perf_counter() - started)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)


def load_peer(gguf: str) -> Any:
    llama_cpp.llama_log_set(SILENCE, None)
    llama_cpp.llama_backend_init()
    features = llama_cpp.llama_print_system_info().decode()
    if platform.machine() == "x86_64" and "AVX2 = 1" not in features:
        sys.exit(f"this llama.cpp was built without AVX2, so it is no fair baseline: {features}")
    model = llama_cpp.llama_model_load_from_file(gguf.encode(), llama_cpp.llama_model_default_params())
    return model or sys.exit(f"llama.cpp cannot load {gguf}")


def time_hone(hone: str, gguf: str, workload: str, threads: int) -> float:
    command = [hone, "bench", gguf, "--json", "--repeats", "1", "--threads", str(threads), "--only", workload]
    done = subprocess.run(command, capture_output=True, text=True)
    speed = None if done.returncode else json.loads(done.stdout)["tokens_per_second"][workload]
    return float(speed or sys.exit(done.stderr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--hone", default=str(Path(__file__).resolve().parent.parent / "target/release/hone"))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    model = load_peer(args.gguf)
    print(f"{'tokens/s':<18}{'hone':>9}{'llama.cpp':>11}{'ratio':>8}")
    for name in args.only:
        peers = [PeerRun(model, WORKLOADS[name], flash, args.threads) for flash in (True, False)]
        rounds = [
            [time_hone(args.hone, args.gguf, name, args.threads), *(peer.tokens_per_second() for peer in peers)]
            for _ in range(args.rounds)
        ]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:<18}{ours:>9.1f}{max(theirs):>11.1f}{ours / max(theirs):>7.2f}×", flush=True)
        for peer in peers:
            peer.close()


if __name__ == "__main__":
    main()
