#!/usr/bin/env python3
"""Time hone and llama.cpp from start to the first token of a chat reply, with the file in the page cache.

hone's time is that of its whole process, exit included. llama.cpp's is taken inside a fresh process and leaves out
Python and the loading of its library; it is the best of repacking the weights or not.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import llama_cpp

from speed import SILENCE

QUESTION = "Hi"


def peer_seconds(gguf: str, prompt_tokens: int, repacks: bool) -> float:
    llama_cpp.llama_log_set(SILENCE, None)
    started = time.perf_counter()
    llama_cpp.llama_backend_init()
    model_params, params = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
    model_params.use_extra_bufts = repacks
    params.n_ctx, params.n_threads, params.n_threads_batch = 512, os.cpu_count(), os.cpu_count()
    context = llama_cpp.llama_init_from_model(llama_cpp.llama_model_load_from_file(gguf.encode(), model_params), params)
    tokens = (llama_cpp.llama_token * prompt_tokens)(*range(100, 100 + prompt_tokens))
    if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, prompt_tokens)):
        sys.exit("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--hone", default=str(Path(__file__).resolve().parent.parent / "target/release/hone"))
    parser.add_argument("--system", help="a system message in place of the template's, to change the prompt's length")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peer", nargs=2, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return print(peer_seconds(args.gguf, args.peer[0], bool(args.peer[1])))
    command = [args.hone, "chat", args.gguf, QUESTION, "--max-tokens", "1", "--json"]
    command += ["--system", args.system] if args.system is not None else []
    rounds = []
    for _ in range(args.rounds):
        started = time.perf_counter()
        reply = subprocess.run(command, capture_output=True, check=True).stdout
        ours, prompt_tokens = time.perf_counter() - started, json.loads(reply)["prompt_tokens"]
        peers = [[sys.executable, __file__, args.gguf, "--peer", str(prompt_tokens), repacks] for repacks in "01"]
        rounds.append([ours, *(float(subprocess.check_output(peer)) for peer in peers)])
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{prompt_tokens} prompt tokens: hone {1e3 * ours:.0f} ms, llama.cpp {1e3 * min(theirs):.0f} ms")


if __name__ == "__main__":
    main()
