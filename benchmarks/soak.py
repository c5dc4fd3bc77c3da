#!/usr/bin/env python3
"""Keep a server under load from clients of which a fifth misbehave, and reload its model under them.

It fails on any 5xx, on a seeded reply that differs from the same request's alone, on KV pages that are still held at
the end, and on memory that grows: the median of the last third of the run may be 10% above that of the middle third.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from live_server import Server, running
from serving import ROOT

CHAT = "/v1/chat/completions"
TOPICS = ["rivers", "the moon", "bread", "chess", "trains", "bees", "winter", "glass"]
BAD_BODIES = [
    b"{",
    b"\xff\xfe",
    b'{"messages": ' + b"[" * 500,
    json.dumps({"messages": [{"role": "user", "content": "word " * 3000}]}).encode(),
    json.dumps({"messages": [{"role": "user", "content": "a"}], "n": 10_000}).encode(),
    json.dumps({"messages": [{"role": "user", "content": "a"}], "guided_regex": "("}).encode(),
    json.dumps({"messages": [{"role": "user", "content": "a"}], "model": "../other"}).encode(),
]


def request(number: int) -> dict[str, Any]:
    system = {
        "role": "system",
        "content": "You are a careful assistant, and you answer in a few plain words. " * (number % 3),
    }
    user = {"role": "user", "content": f"Give me {number} facts about {TOPICS[number % len(TOPICS)]}."}
    body = {"messages": [system, user], "seed": number, "temperature": 0.9, "max_tokens": 8 + number % 17}
    return body | {"n": 1 + (number % 7 == 0)} | ({"guided_regex": "[A-Z][a-z ]{5,30}"} if number % 5 == 0 else {})


def reply(server: Server, number: int, is_streamed: bool) -> tuple[int, list[str]]:
    body = request(number)
    answer, texts = server.send(CHAT, body | {"stream": is_streamed}), [""] * body["n"]
    for chunk in answer.events() if is_streamed else [answer.json()]:
        if "error" in chunk:
            return 500 if answer.status == 200 else answer.status, []
        for choice in chunk["choices"]:
            texts[choice["index"]] += choice["delta" if is_streamed else "message"].get("content", "")
    return answer.status, texts


def misbehave(server: Server, rng: random.Random) -> str:
    if rng.random() < 0.5:
        time.sleep(0.2)
        return f"bad request: {server.send(CHAT, rng.choice(BAD_BODIES)).status}"
    body = json.dumps(
        request(1 + 5 * rng.randrange(9)) | {"max_tokens": 300, "ignore_eos": True, "stream": rng.random() < 0.5}
    )
    whole = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(server.address) as connection:
        connection.sendall(whole if rng.random() < 0.8 else whole[: rng.randrange(len(whole))])
        time.sleep(rng.choice([0.0, 0.05, 0.5, 3.0]))
    return "disconnected"


def soak(server: Server, seconds: float, clients: int, kinds: int) -> tuple[Counter[str], list[float]]:
    """What happened how often, and the memory throughout."""
    alone = [reply(server, number, False)[1] for number in range(kinds)]
    end = time.monotonic() + seconds

    def client(index: int) -> Counter[str]:
        rng, outcomes = random.Random(index), Counter[str]()
        while time.monotonic() < end:
            if index % 5 == 0:
                outcomes[misbehave(server, rng)] += 1
                continue
            number = rng.randrange(kinds)
            status, texts = reply(server, number, rng.random() < 0.5)
            outcomes["equal" if texts == alone[number] else f"WRONG: {status}"] += 1
        return outcomes

    def reload(_: int) -> Counter[str]:
        outcomes = Counter[str]()
        while time.monotonic() < end - seconds / 20:
            time.sleep(seconds / 20)
            status = server.send("/v2/repository/models/model/load", {}).status
            outcomes["reloaded" if status == 200 else f"WRONG reload: {status}"] += 1
        return outcomes

    memory = []
    with ThreadPoolExecutor(clients + 1) as pool:
        futures = [pool.submit(client, index) for index in range(clients)] + [pool.submit(reload, 0)]
        while time.monotonic() < end:
            memory.append(server.metric("process_resident_memory_bytes") / 1e6)
            time.sleep(seconds / 300)
    return sum((future.result() for future in futures), Counter[str]()), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file or a checkpoint folder")
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kinds", type=int, default=100, help="the number of different seeded requests")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as repository:
        Path(repository, "model/1").mkdir(parents=True)
        Path(repository, "model/1/model.json").write_text(
            json.dumps({"model": str(args.model.resolve()), "max_model_len": 600})
        )
        with running(args.hone, "--repository", repository) as server:
            outcomes, memory = soak(server, args.seconds, args.clients, args.kinds)
            time.sleep(2)
            left = [
                server.metric(name)
                for name in ["hone_kv_pages_in_use", "vllm:num_requests_running", "vllm:num_requests_waiting"]
            ]
            failures = server.metric("hone_requests_total", 'status="5')
    third = len(memory) // 3
    thirds = [statistics.median(memory[start : start + third]) for start in [0, third, 2 * third]]
    print(f"{dict(sorted(outcomes.items()))}\n5xx: {failures:.0f}\npages held, running and waiting at the end: {left}")
    print(f"memory, median of each third: {[round(size) for size in thirds]} MB; at most {max(memory):.0f} MB")
    is_wrong = any(name.startswith("WRONG") for name in outcomes) or not (outcomes["equal"] and outcomes["reloaded"])
    # The allocator keeps some of each reload's memory for a while, which matters beside a tiny model.
    has_grown = thirds[2] > max(1.1 * thirds[1], thirds[1] + 20)
    sys.exit(int(is_wrong or failures > 0 or any(left) or has_grown))


if __name__ == "__main__":
    main()
