#!/usr/bin/env python3
"""Embed the `text` of each row of a JSONL file offline, and through the server with one text in each request.

The sides take turns. The offline time leaves out loading and writing; the clients share the machine with the server.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from live_server import Server, running
from serving import ROOT


async def client(server: Server, texts: Iterator[str]) -> None:
    """As little HTTP as will do, since its time is taken from the server's cores."""
    reader, writer = await asyncio.open_connection(*server.address)
    for text in texts:
        body = json.dumps({"input": text}).encode()
        writer.write(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 200"), head
        await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    writer.close()


async def served_rate(server: Server, texts: list[str], clients: int) -> float:
    started, shared = time.perf_counter(), iter(texts)
    await asyncio.gather(*(client(server, shared) for _ in range(clients)))
    return len(texts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in args.texts.read_text().splitlines()]

    def offline_rate() -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [args.hone, "embed", args.model, "--file", args.texts, "-o", Path(folder, "v.npy"), "--json"]
            return len(texts) / float(
                json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["seconds"]
            )

    with running(args.hone, args.model) as server:
        rounds = [(offline_rate(), asyncio.run(served_rate(server, texts, args.clients))) for _ in range(args.rounds)]
        [stats] = server.json("/v2/models/stats")["model_stats"]
    offline, served = map(statistics.median, zip(*rounds, strict=True))
    print(f"offline: {offline:.0f} texts/s\n{args.clients} clients: {served:.0f} texts/s, {served / offline:.0%}")
    print(f"texts in a batch: {stats['inference_count'] / stats['execution_count']:.1f}")


if __name__ == "__main__":
    main()
