#!/usr/bin/env python3
"""How often `hone drift` flags windows of Banking77, as they are and with a fifth from CLINC150's other domains.

DATA has `banking77` and `clinc150`. Each window has a reference of its own, and shares no text with it.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

WINDOW = 200
BANKING = ["banking", "credit_cards"]


def read(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--reference", type=int, default=WINDOW, help="how many texts it has")
    parser.add_argument("--windows", type=int, default=100)
    parser.add_argument("--hone", default="target/release/hone")
    args = parser.parse_args()
    domains = json.loads((args.data / "clinc150/domains.json").read_text())
    intents = {intent for name, own in domains.items() if name not in BANKING for intent in own}
    others = [row["text"] for row in read(args.data / "clinc150/test.jsonl") if row["intent"] in intents]
    banking, draw = [row["text"] for row in read(args.data / "banking77/test.jsonl")], random.Random(1)

    def is_drifted(strangers: int, folder: Path) -> bool:
        texts = draw.sample(banking, args.reference + WINDOW - strangers) + draw.sample(others, strangers)
        command = [args.hone, "drift", "--json"]
        for side, own in [("reference", texts[: args.reference]), ("current", texts[args.reference :])]:
            (folder / f"{side}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
            command += [f"--{side}", str(folder / f"{side}.jsonl")]
        return bool(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["drifted"])

    with tempfile.TemporaryDirectory() as folder:
        for strangers in [0, WINDOW // 5]:
            count = sum(is_drifted(strangers, Path(folder)) for _ in range(args.windows))
            print(f"With {strangers} of {WINDOW} from other domains, {count} of {args.windows} drifted", flush=True)


if __name__ == "__main__":
    main()
