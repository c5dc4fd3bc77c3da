#!/usr/bin/env python3
"""Ask for a reply under each JSON Schema of a file, validate it with `jsonschema`, and time the constraint.

Each line of the file is {"name": …, "schema": …}. The cost is the time for each token after the first, less that of
an unconstrained reply of the same length, asked for straight afterwards.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
import openai

from serving import ROOT, server


def timed(
    client: openai.OpenAI, prompt: str, tokens: int, seed: int, **fields: Any
) -> tuple[str, str, int, float, float]:
    """The text, why it ended, its tokens, the seconds to its first one, and the seconds for each later one."""
    started, first, text, finish, count = time.perf_counter(), 0.0, "", "", 0
    for chunk in client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": prompt}],
        max_tokens=tokens,
        seed=seed,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=fields,
    ):
        for choice in chunk.choices:
            text, finish = text + (choice.delta.content or ""), choice.finish_reason or finish
        first = first or (time.perf_counter() if text else 0.0)
        count = chunk.usage.completion_tokens if chunk.usage else count
    return text, finish, count, first - started, (time.perf_counter() - first) / max(count - 1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--hone", default=str(ROOT / "target/release/hone"))
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=300)
    args = parser.parse_args()
    schemas, replies, reasons = Counter[str](), Counter[str](), Counter[str]()
    delays, token_seconds = [], []
    with server(args, "--no-speculation") as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        for case in map(json.loads, args.schemas.read_text().splitlines()):
            prompt, schema = f"Write a short {case['name']} file as JSON.", case["schema"]
            try:
                for seed in range(args.samples):
                    text, finish, count, delay, each = timed(client, prompt, args.max_tokens, seed, guided_json=schema)
                    validator = jsonschema.validators.validator_for(schema)(
                        schema, format_checker=jsonschema.FormatChecker()
                    )
                    outcome = (
                        "cut off"
                        if finish != "stop"
                        else "valid"
                        if validator.is_valid(json.loads(text))
                        else "INVALID"
                    )
                    replies[outcome] += 1
                    if outcome == "INVALID":
                        print(f"{case['name']}: {text}")
                    if seed > 0 and count >= 20:
                        _, _, _, plain_delay, plain_each = timed(client, prompt, count, seed, ignore_eos=True)
                        delays.append(delay - plain_delay)
                        token_seconds.append((each, plain_each))
                schemas["enforced"] += 1
            except openai.BadRequestError as error:
                schemas["refused"] += 1
                reasons[error.message.split("cannot be enforced: ")[-1].split("', 'type'")[0][:110]] += 1
    print(f"schemas: {dict(schemas)}\nreplies: {dict(replies)}")
    for reason, count in reasons.most_common():
        print(f"  {count:3} {reason}")
    cost = statistics.median(constrained - plain for constrained, plain in token_seconds)
    print(f"each token: {1e3 * cost:+.2f} ms on {1e3 * statistics.median(plain for _, plain in token_seconds):.2f} ms")
    print(f"first token: {1e3 * statistics.median(delays):+.1f} ms, and at worst {1e3 * max(delays):+.0f} ms")


if __name__ == "__main__":
    main()
