"""Several ranks under MPICH's `mpiexec`, against one process."""

import json
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from conftest import HONE, ROOT, eventually, write_rows
from live_server import running
from ranks import error_of, launcher, report_on, run_on, weights_in

WORDS = "the and in there another on cat ran is then he dog sat mat home all of them went".split()
MODES = [{}, {"zero": 1}, {"zero": 2}, {"zero": 3}]
MODES += [{"tensor": "all"}, {"tensor": "all", "sequence": True}, {"context": "all"}, {"expert": "all"}]
MODES += [{"pipeline": "all"}, {"pipeline": "all", "interleave": 2}]
LAYOUTS = [
    (ranks, {name: ranks if value == "all" else value for name, value in mode.items()})
    for ranks in [2, 4]
    for mode in MODES
] + [
    (4, {"tensor": 2, "sequence": True, "pipeline": 2}),
    (4, {"tensor": 2, "zero": 3}),
    (4, {"context": 2, "expert": 4, "zero": 2}),
]


def options_for(layout):
    names = {name: f"--{name}" if name in ["zero", "interleave"] else f"--{name}-parallel" for name in layout}
    return [names[name] if value is True else f"{names[name]}={value}" for name, value in layout.items()]


def sentences(count, seed, lengths=(4, 24)):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*lengths))) for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_rows(folder / "texts.jsonl", [{"text": text} for text in sentences(120, 0)])
    (folder / "drift.txt").write_text("the cat sat on the mat")
    triples = zip(*(sentences(40, seed, (2, 8)) for seed in [1, 2, 3]), strict=True)
    write_rows(
        folder / "pairs.jsonl", [dict(zip(["prompt", "chosen", "rejected"], own, strict=True)) for own in triples]
    )
    return folder


def pretraining(folder, model, *more):
    words = ["tune", "pretrain", model, "--data", folder / "texts.jsonl", "--drift-text", folder / "drift.txt"]
    return [*words, "--max-length", 32, "--precision", "f32", "--overwrite", *more]


@pytest.fixture(scope="module")
def models(tiny_models, folder):
    """A dense model and a mixture of experts, with enough heads and blocks for four ranks."""
    for name in ["smol", "mixtral"]:
        config = shutil.copytree(tiny_models / name, folder / f"{name}-config") / "config.json"
        shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8, "num_hidden_layers": 8}
        config.write_text(json.dumps(json.loads(config.read_text()) | shape))
        run_on(1, *pretraining(folder, config.parent, "--from-config", "--steps", 5, "-o", folder / name))
    return folder


@pytest.fixture(scope="module")
def results(models):
    subprocess.run(
        "cargo build -q --release --features hone-llm/mpi --example log_probabilities".split(), cwd=ROOT, check=True
    )
    example = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/examples/log_probabilities"

    @cache
    def of(name, ranks=1, **layout):
        """Every log-probability on some texts, and the change that ten steps make to the weights."""
        command = [*launcher(ranks), example, models / name, json.dumps(layout)]
        logprobs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120).stdout)
        steps = ["--steps", 10, "--batch", 8, "--lr", 1e-3, "--weight-decay", 0.1, "--validation-share", 0]
        run_on(ranks, *pretraining(models, models / name, *steps, *options_for(layout), "-o", models / "tuned"))
        return np.array(logprobs), weights_in(models / "tuned") - weights_in(models / name)

    return of


@pytest.mark.parametrize(
    ("ranks", "layout"), LAYOUTS, ids=lambda own: "".join(options_for(own)) if isinstance(own, dict) else None
)
def test_a_layout_gives_the_logits_and_the_update_of_one_process(results, ranks, layout):
    name = "mixtral" if "expert" in layout else "smol"
    (logprobs, update), (right_logprobs, right_update) = results(name, ranks, **layout), results(name)
    assert np.abs(logprobs - right_logprobs).max() < 1e-4 < right_logprobs.std()
    assert error_of(update, right_update) < 1e-3


@pytest.mark.parametrize(
    ("method", "options", "layout"),
    [
        ("dpo", [], {"zero": 3, "pipeline": 2}),
        ("grpo", ["--reward", "words:3", "--max-tokens", 6], {"zero": 3, "tensor": 2}),
        ("ppo", ["--reward", "words:3", "--max-tokens", 6], {"pipeline": 2, "interleave": 2}),
        ("reward", ["--full"], {"context": 2, "tensor": 2}),
    ],
)
def test_other_methods_learn_as_in_one_process(models, method, options, layout):
    words = ["tune", method, models / "smol", "--data", models / "pairs.jsonl", "--drift-text", models / "drift.txt"]
    words += [*options, "--steps", 3, "--batch", 4, "--precision", "f32", "--overwrite", "-o"]
    right, found = report_on(1, *words, models / "one"), report_on(4, *words, models / "four", *options_for(layout))
    assert error_of(weights_in(models / "four"), weights_in(models / "one")) < 1e-3
    for name in set(right["metrics"]) - {name for name in right["metrics"] if "second" in name}:
        assert found["metrics"][name]["after"] == pytest.approx(right["metrics"][name]["after"], abs=1e-3), name


def ranks_of(job):
    """The launcher's grandchildren, in the order that it started them."""

    def children(pid):
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    return [int(rank) for proxy in children(job.pid) for rank in children(proxy)]


def kill_a_rank_once(path_exists, ranks, *words):
    command = [*launcher(ranks), HONE, *map(str, words)]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as job:
        try:
            eventually(path_exists)
            os.kill(ranks_of(job)[-1] if ranks > 1 else job.pid, signal.SIGKILL)
            assert job.wait(10) != 0
        finally:
            job.kill()


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ((4, {"tensor": 2, "zero": 3}), (3, {"pipeline": 3})),
        ((2, {"pipeline": 2}), (1, {})),
        ((1, {}), (2, {"zero": 2})),
    ],
)
def test_a_job_ends_with_a_lost_rank_and_resumes_under_another_layout(models, tmp_path, first, then):
    words = pretraining(models, models / "smol", "--steps", 60, "--batch", 4, "--save-every", 3, "--validate-every", 2)
    words += ["--patience", 100]
    run_on(1, *words, "-o", tmp_path / "right")
    words += ["-o", tmp_path / "found"]
    kill_a_rank_once((tmp_path / "found.work/state-0.piece").exists, first[0], *words, *options_for(first[1]))
    assert "resuming after step" in run_on(then[0], *words, *options_for(then[1])).stderr
    start, found, right = map(weights_in, [models / "smol", tmp_path / "found", tmp_path / "right"])
    assert error_of(found - start, right - start) < 1e-3
    assert "is up to date" in run_on(2, *[own for own in words if own != "--overwrite"]).stderr


@pytest.mark.parametrize(
    ("ranks", "words", "problem"),
    [
        (3, ["--tensor-parallel=3"], "3 tensor ranks cannot share out 8 heads"),
        (3, ["--tensor-parallel=2"], "needs a multiple of 2 ranks, and there are 3"),
        (1, ["--pipeline-parallel=2"], "mpiexec -n 2"),
        (1, ["--zero=1"], "no second data or context rank"),
        (2, ["--expert-parallel=2"], "this model is dense"),
        (2, ["--sequence-parallel"], "needs more than one tensor rank"),
        (3, ["--pipeline-parallel=3", "--interleave=2"], "cannot share out 8 blocks"),
        (4, ["--batch=2"], "leaves some of the 4 data ranks nothing to do"),
    ],
)
def test_an_impossible_layout_is_refused_once_with_the_reason(models, tmp_path, ranks, words, problem):
    done = run_on(ranks, *pretraining(models, models / "smol", *words, "-o", tmp_path / "out"), code=2)
    assert done.stderr.count("error:") == done.stderr.count(problem) == 1
    assert not list(tmp_path.iterdir())


def test_a_failure_of_the_leader_alone_ends_all_and_other_commands_refuse_ranks(models, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    done = run_on(2, *pretraining(models, models / "smol", "-o", tmp_path), code=1)
    assert done.stderr.count("error:") == 1 and "hone did not write" in done.stderr
    assert "would do the same work" in run_on(2, "inspect", models / "smol", code=2).stderr
    assert "behind a router" in run_on(2, "serve", models / "smol", "--port", 0, code=2).stderr


def test_a_pipe_is_refused_and_a_signal_leaves_no_output(models, tmp_path):
    assert "is a pipe" in run_on(2, "eval", "perplexity", models / "smol", "--data=/dev/stdin", code=2).stderr

    for stop in [signal.SIGTERM, signal.SIGINT] * 2:
        shutil.rmtree(tmp_path / "out.work", ignore_errors=True)
        options = ["--steps", 9999, "--patience", 999, "--save-every", 1, "-o", tmp_path / "out"]
        words = map(str, pretraining(models, models / "smol", *options))
        with subprocess.Popen([*launcher(2), HONE, *words], stdin=subprocess.DEVNULL) as job:
            eventually((tmp_path / "out.work/state-0.piece").exists)
            job.send_signal(stop)
            assert job.wait(10) == 128 + stop
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (4, 1), (1, 2), (1, 4), (2, 2)])
def test_a_sharded_server_answers_as_one_process_and_drains(models, tensor, pipeline):
    def ask(server, text, tokens=8):
        fields = {
            "prompt": text,
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "logprobs": 5,
            "echo": True,
        }
        return server.json("/v1/completions", fields)["choices"][0]

    texts, model = sentences(6, 5), [models / "smol", "--kv-type", "f32"]
    layout = options_for({"tensor": tensor, "pipeline": pipeline})
    with (
        running(HONE, *model) as one,
        running([*launcher(tensor * pipeline), HONE], *model, *layout) as several,
        ThreadPoolExecutor(len(texts)) as clients,
    ):
        for text, found in zip(texts, clients.map(lambda text: ask(several, text), texts), strict=True):
            right = ask(one, text)
            assert found["text"] == right["text"]
            for own, other in zip(*(own["logprobs"]["top_logprobs"][1:] for own in [found, right]), strict=True):
                assert own == pytest.approx(other, abs=1e-4)
        assert several.send("/v2/repository/models/smol/unload", {}).status == 400
        last = clients.submit(ask, several, "the cat", 400)
        eventually(lambda: last.done() or several.metric("vllm:num_requests_running"))
        several.process.terminate()
        assert len(last.result()["logprobs"]["tokens"]) > 400 and several.process.wait(20) == 0


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_curation_writes_the_same_bytes(tmp_path, ranks):
    rng, texts = random.Random(0), sentences(9000, 6, (30, 50))
    texts += rng.sample(texts, 700) + [text + " then" for text in rng.sample(texts, 700)] + ["CafÃ© on the mat", ""]
    rng.shuffle(texts)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    rows.write_text(rows.read_text() + "{broken\n")
    reports, outputs = [], []
    for count in [1, ranks]:
        (output := tmp_path / str(count)).mkdir()
        reports.append(report_on(count, "data", "curate", rows, "--kind", "short", "-o", output / "clean.jsonl"))
        outputs.append({file.name: file.read_bytes() for file in output.iterdir() if ".report." not in file.name})
    assert outputs[0] == outputs[1] and reports[0]["metrics"] == reports[1]["metrics"]
    dropped = b"".join(outputs[0].values())
    assert dropped.count(b"exact_duplicate") >= 700 and dropped.count(b"near_duplicate") > 600


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_evaluation_gives_the_same_scores(models, tmp_path, ranks):
    questions = [{"question": text, "answer": 0, "choices": ["cat", "dog"]} for text in sentences(9, 7)]
    write_rows(tmp_path / "questions.jsonl", questions)
    task = 'format_version = 1\nanswer = "answer"\n%s\n'
    task += '[[prompt]]\nname = "plain"\nversion = 1\ntemplate = "{{ question }}"\n%s'
    (tmp_path / "choice.toml").write_text(task % ('choices = "choices"', ""))
    (tmp_path / "free.toml").write_text(task % ("", "max_tokens = 4"))
    texts = ["--data", models / "texts.jsonl", "--window", 16]
    jobs = [
        ["perplexity", models / "smol", *texts],
        ["kl", models / "mixtral", "--reference", models / "mixtral", "--kv-type", "q8", *texts],
    ]
    jobs += [
        ["task", tmp_path / task, models / "smol", "--data", tmp_path / "questions.jsonl"]
        for task in ["choice.toml", "free.toml"]
    ]
    for job in jobs:
        right, found = (report_on(count, "eval", *job, "-o", tmp_path / "report") for count in [1, ranks])
        assert found["results"] and found["results"] == right["results"]
        assert found["runs"][0]["intervals"] == right["runs"][0]["intervals"]


def test_sharded_calibration_loses_as_little_and_resumes_on_other_ranks(tiny_models, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(sentences(1500, 8)))
    words = ["optimize", tiny_models / "gemma4", "--type", "q4_0", "--calibration", text]

    def loss(report):
        return report["metrics"]["kl_divergence"]["after"]

    (held_out := tmp_path / "held-out.txt").write_text("\n".join(sentences(300, 9)))
    words += ["--held-out", held_out, "-o"]
    right = loss(report_on(1, *words, tmp_path / "one.gguf"))
    plain = loss(report_on(1, *words[:4], "--method", "rtn", *words[6:], tmp_path / "plain.gguf"))
    found = run_on(2, *words, tmp_path / "two.gguf", "--json")
    assert "nothing to do" not in found.stderr
    assert loss(json.loads(found.stdout)) == pytest.approx(right, rel=0.1) and right < 0.8 * plain
    kill_a_rank_once((tmp_path / "three.gguf.work/position.piece").exists, 3, *words, tmp_path / "three.gguf")
    resumed = run_on(4, *words, tmp_path / "three.gguf", "--json")
    assert "resuming" in resumed.stderr and loss(json.loads(resumed.stdout)) == pytest.approx(right, rel=0.1)
