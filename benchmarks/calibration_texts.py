#!/usr/bin/env python3
"""Write cal.txt, half prose and half chat, and prose.txt and chat.txt, which share nothing with it.

DATA has wikitext2/wiki.valid.raw and dolly/train.jsonl. Chats are in ChatML, as SmolLM2 reads them.
"""

import argparse
import json
from pathlib import Path

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
FITTED_SHARE = 0.7
RUN_LETTERS = 18_000


def transcript(row: dict[str, str]) -> str:
    question = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
    turns = [("system", SYSTEM), ("user", question), ("assistant", row["response"])]
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


def runs(parts: list[str]) -> list[str]:
    joined = [""]
    for part in parts:
        if len(joined[-1]) > RUN_LETTERS:
            joined.append("")
        joined[-1] += part
    return joined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    prose = (args.data / "wikitext2/wiki.valid.raw").read_text().splitlines(keepends=True)
    chats = [transcript(json.loads(line)) for line in (args.data / "dolly/train.jsonl").read_text().splitlines()]
    fitted = []
    for name, parts in [("prose", prose), ("chat", chats)]:
        cut = int(FITTED_SHARE * len(parts))
        fitted.append(runs(parts[:cut]))
        (args.folder / f"{name}.txt").write_text("".join(parts[cut:]))
    # They take turns, so that a tool which reads only the start sees both.
    (args.folder / "cal.txt").write_text("".join(a + b for a, b in zip(*fitted, strict=False)))


if __name__ == "__main__":
    main()
