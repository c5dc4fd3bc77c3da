#!/usr/bin/env python3
"""Time LoRA in hone and in TRL, in turns, on the same rows of E2E NLG: examples a second and peak memory.

Needs `pip install datasets peft trl`. Both train rank 16 with alpha 32 on every linear layer, in batches of 8 and in
float32, with the loss on the reply. TRL has gradient checkpointing off, which is its faster setting.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BATCH = 8
WARM_UP_STEPS = 2


def train_with_trl(model: str, data: Path, steps: int) -> float:
    import peft
    import transformers
    import trl
    from datasets import Dataset

    ends: list[float] = []
    clock = transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    rows = [
        {
            "prompt": [{"role": "user", "content": row["mr"]}],
            "completion": [{"role": "assistant", "content": row["ref"]}],
        }
        for row in json.loads(data.read_text())
    ]
    options: dict[str, Any] = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "learning_rate": 1e-3}
    options |= {"max_steps": steps, "per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    options |= {"save_strategy": "no", "report_to": "none", "model_init_kwargs": {"dtype": "float32"}}
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    config = trl.SFTConfig(str(data.with_name("trl")), **options)
    trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=adapter, callbacks=[clock]).train()
    return BATCH * (steps - WARM_UP_STEPS) / (ends[-1] - ends[WARM_UP_STEPS - 1])


def run(command: list[Any]) -> tuple[str, float]:
    """What it printed, and its peak memory in MB."""
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    assert child.stdout
    printed = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return printed, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="JSONL with mr and ref")
    parser.add_argument("--hone", default="target/release/hone")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        print(f"\n{train_with_trl(args.model, args.data, args.steps)}")
        return
    rows = random.Random(0).sample(
        [json.loads(line) for line in args.data.read_text().splitlines()], BATCH * args.steps
    )
    found: dict[str, list[tuple[float, float]]] = {"hone": [], "trl": []}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.json")
        data.write_text(json.dumps(rows))
        ours = [args.hone, "tune", "sft", args.model, "--data", data, "--prompt-field", "mr", "--response-field", "ref"]
        ours += ["--lr", 1e-3, "--no-shuffle", "--validation-share", 0, "-o", f"{folder}/hone", "--overwrite", "--json"]
        for _ in range(args.rounds):
            printed, memory = run(ours)
            found["hone"].append((json.loads(printed)["metrics"]["examples_per_second"]["after"], memory))
            printed, memory = run([sys.executable, __file__, args.model, data, "--steps", args.steps, "--as-peer"])
            found["trl"].append((float(printed.split()[-1]), memory))
    medians = {name: [statistics.median(figures) for figures in zip(*own, strict=True)] for name, own in found.items()}
    for name, (speed, memory) in medians.items():
        print(f"{name}: {speed:.2f} examples/s in {memory:.0f} MB")
    speed, memory = (own / peer for own, peer in zip(medians["hone"], medians["trl"], strict=True))
    print(f"{speed:.2f} times the speed, in {memory:.2f} of the memory")


if __name__ == "__main__":
    main()
