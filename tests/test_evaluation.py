"""Evaluating a model behind a URL, and the blind page."""

import json
import re
import subprocess
import time

import pytest
from playwright.sync_api import expect
from scipy.stats import spearmanr
from sklearn.metrics import cohen_kappa_score

from conftest import HONE, eventually, failure, write_rows

SUMS = 'data = "rows.jsonl"\nanswer = "n"\nmatch = "number"\n[[prompt]]\nname = "p"\nversion = 1\nchat = true\n'
SUMS += 'template = "Say {{ n }}"\n'


def sums(folder, mock, rows, more=""):
    write_rows(folder / "rows.jsonl", [{"n": n} for n in range(rows)])
    (folder / "task.toml").write_text(SUMS + more)
    return ["eval", "task", str(folder / "task.toml"), mock.url, "-o", str(folder / "out")]


def test_a_served_model_scores_as_it_does_here(hone, serve, tiny_models, tmp_path):
    rows = [{"goal": f"é {n} the", "sol1": "in there", "sol2": f"in café {n}", "label": n % 2} for n in range(20)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with serve(tiny_models / "llama3") as server:
        found = hone("eval", "task", "piqa", tiny_models / "llama3", server.url, "--data", data, "--prompt", "all")
    assert found["results"][:2] == found["results"][2:]
    outputs = [[(row["place"], row["got"]) for row in run["worst_failures"]] for run in found["runs"]]
    tokens = [(run["cost"]["prompt_tokens"], run["cost"]["completion_tokens"]) for run in found["runs"]]
    assert outputs[:2] == outputs[2:] and tokens[:2] == tokens[2:]


def test_passing_failures_are_tried_again_no_sooner_than_asked(hone, mock, tmp_path):
    replies = iter([(429, {"retry-after": "1"}), (503, {}), "slow", "It is 0."])
    mock.reply = lambda *_: time.sleep(2) or "1" if (reply := next(replies)) == "slow" else reply
    found = hone(*sums(tmp_path, mock, 1), "--timeout", "1s")
    times = [at for at, _ in mock.asked]
    assert found["accuracy"] == 1 and len(times) == 4 and times[1] - times[0] > 1 and "secret" not in json.dumps(found)
    for status, tries in [(400, 1), (500, 2)]:
        mock.asked, mock.reply = [], lambda *_, status=status: (status, {})
        error = failure(*sums(tmp_path, mock, 1), "--retries", 1)
        assert f"line 1: http://127.0.0.1:{mock.server_port}/v1: status {status}: not now" in error
        assert len(mock.asked) == tries


def test_a_killed_run_resumes_without_asking_again(hone, mock, tmp_path):
    mock.reply = lambda prompt, _: time.sleep(0.1) or prompt
    command = [*sums(tmp_path, mock, 40), "--concurrency", "1"]
    with subprocess.Popen([HONE, *command], stderr=subprocess.DEVNULL) as run:
        eventually(lambda: any(tmp_path.glob("*.work/*.piece")))
        run.kill()
    mock.asked = []
    assert hone(*command)["accuracy"] == 1 and 0 < len(mock.asked) < 39 and not any(tmp_path.glob("*.work"))


def test_samples_vote_and_a_server_without_likelihoods_is_not_scored_by_chance(hone, mock, tmp_path):
    mock.reply = lambda prompt, body: [f"Answer: {prompt.split()[1]}", "#### 99", "Hmm"][
        [0, 0, 1, 2, 2][body["seed"] % 5]
    ]
    found = hone(*sums(tmp_path, mock, 6, "chain_of_thought = true\nsamples = 5\n"))
    assert found["accuracy"] == 1 and len(mock.asked) == 30 and "step by step" in str(mock.asked[0])
    data = write_rows(tmp_path / "rows.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}])
    mock.reply = lambda *_: "b"
    assert "does not give a prompt's log-prob" in failure(
        "eval", "task", "piqa", mock.url, "--data", data, "-o", tmp_path
    )


def longer_wins(prompt, _):
    first, second = (len(text) for text in re.findall(r"\[Response .\]\n(.*)", prompt))
    return json.dumps({"verdict": "A" if first >= second else "B"})


def test_a_judge_sees_both_orders_and_its_agreement_equals_scikit_learns(hone, mock, tmp_path):
    rows = [
        {"prompt": f"p{n}", "x": "x" * (1 + n % 3), "y": "yy", "side": n % 5 % 3, "stars": 1 + n % 4} for n in range(40)
    ]
    command = ["eval", "judge", mock.url, "--data", write_rows(tmp_path / "rows.jsonl", rows), "-o", tmp_path]
    mock.reply = longer_wins
    found = hone(*command, "--pair", "x", "y", "--rating", "side")
    verdicts, ratings = [[2, 0, 1][n % 3] for n in range(40)], [row["side"] for row in rows]
    assert found["kappa"] == pytest.approx(cohen_kappa_score(ratings, verdicts))
    assert found["agreement"] == sum(map(int.__eq__, ratings, verdicts)) / 40 and found["consistency"] == 27 / 40
    mock.reply = lambda prompt, _: json.dumps({"verdict": len(re.search(r"\[Response\]\n(.*)", prompt)[1])})
    found = hone(*command, "--response-field", "x", "--rating", "stars")
    assert found["spearman"] == pytest.approx(
        spearmanr([len(row["x"]) for row in rows], [row["stars"] for row in rows])[0]
    )
    mock.reply = lambda *_: "Both are lovely."
    assert "does not keep to response_format" in failure(*command, "--pair", "x", "y")
    mock.reply = longer_wins
    assert hone(*command, "--pair", "x", "y")["consistency"] == 27 / 40


def test_the_blind_page_hides_the_sides_and_its_ratings_come_back(browser, hone, mock, tmp_path):
    markup = "</script><img src=x onerror=alert(1)> /*CONTENTS*/"
    rows = [{"prompt": f"{markup} {n}", "ours": f"{markup} longer", "theirs": f"short {n}"} for n in range(12)]
    options = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--pair", "ours", "theirs"]
    hone("eval", "ab", *options, "-o", tmp_path / "ab.html")
    hone("eval", "ab", *options[:3], "theirs", "ours", "-o", tmp_path / "swapped.html")
    assert (tmp_path / "ab.html").read_text() == (tmp_path / "swapped.html").read_text()
    page, sides = browser.new_page(), []
    page.goto((tmp_path / "ab.html").as_uri())
    for number in range(10):
        expect(page.locator("#status")).to_contain_text(f"Pair {number + 1} of 12")
        assert page.locator("#prompt").inner_text().startswith(markup) and page.locator("img").count() == 0
        sides.append("1" if "longer" in page.locator("#first").inner_text() else "2")
        page.keyboard.press(sides[-1]) if number else page.get_by_text("About equal").click()
        if number == 4:
            page.reload()
    with page.expect_download() as download:
        page.get_by_text("Save ratings").click()
    download.value.save_as(tmp_path / "ratings.jsonl")
    options += ["--ratings", tmp_path / "ratings.jsonl"]
    found = hone("eval", "ab", *options)
    assert (found["rows"], found["win_rate"], set(sides)) == (10, 0.95, {"1", "2"})
    mock.reply = longer_wins
    assert hone("eval", "judge", mock.url, *options, "-o", tmp_path)["agreement"] == 0.9
