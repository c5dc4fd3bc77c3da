"""ARC-Easy and PIQA: `hone eval task` beside lm-eval's `hf` back end, and lm-eval against `hone serve`.

Needs `lm-eval[api]`, `torch`, `transformers` and `accelerate`. lm-eval gets its fastest batch size, and is timed
without its imports and without loading the model or the data. hone is timed as a whole process.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from live_server import running

PROMPTS = {
    "arc": {"doc_to_text": "{{query}}\nAnswer:", "doc_to_target": "gold", "doc_to_choice": "choices"},
    "piqa": {
        "doc_to_text": "Question: {{goal}}\nAnswer:",
        "doc_to_target": "label",
        "doc_to_choice": "{{[sol1, sol2]}}",
    },
}


def with_lm_eval(model: Any, name: str, data: Path, limit: int | None = None) -> dict[str, float]:
    metrics = [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in ["acc", "acc_norm"]]
    config: dict[str, Any] = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
    }
    config |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": metrics} | PROMPTS[name]
    task = ConfigurableTask(config=config)
    started = time.perf_counter()
    found = simple_evaluate(model, tasks=[task], limit=limit, bootstrap_iters=0, log_samples=False)["results"][name]
    seconds = time.perf_counter() - started
    return {"accuracy": found["acc,none"], "accuracy_norm": found["acc_norm,none"], "seconds": seconds}


def with_hone(hone: str, model: str, name: str, data: Path, options: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [hone, "eval", "task", name, model, "--data", str(data), "-o", folder, "--json", *options]
        found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        seconds = time.perf_counter() - started
    return {"accuracy": found["accuracy"], "accuracy_norm": found["accuracy_norm"], "seconds": seconds}


def fastest_batch(model: Any, data: Path) -> int:
    times = {}
    for size in [8, 8, 16, 32, 64]:
        model.batch_size_per_gpu = size
        times[size] = with_lm_eval(model, "arc", data, limit=32)["seconds"]
    print("seconds for 32 rows, by batch size:", times, flush=True)
    return min(times, key=lambda size: times[size])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arc", type=Path, help="rows of query, choices and gold")
    parser.add_argument("piqa", type=Path, help="rows of goal, sol1, sol2 and label")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hone", default="target/release/hone")
    sides = ["hf", "hone", "hone-int8", "served"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    args = parser.parse_args()
    if "hf" in args.sides:
        peer = HFLM(args.model, device="cpu", dtype="float32")
        peer.batch_size_per_gpu = fastest_batch(peer, args.arc)
    for name, data in [("arc", args.arc), ("piqa", args.piqa)]:
        for side in args.sides:
            if side == "hf":
                found = with_lm_eval(peer, name, data)
            elif side == "served":
                with running(args.hone, args.model) as server:
                    url = f"{server.url}/v1/completions"
                    found = with_lm_eval(LocalCompletionsAPI(url, model=args.model, batch_size=32), name, data)
            else:
                found = with_hone(args.hone, args.model, name, data, ["--int8"] if side == "hone-int8" else [])
            print(name, side, json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
