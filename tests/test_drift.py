"""`hone drift`, with a real embedder."""

import random

import pytest

from conftest import failure, write_rows

ASKS = ["Why was", "When was", "Can you check if", "I do not see how", "Please tell me whether", "Who says"]
CARDS = ["my card blocked", "my card sent", "the new card activated", "my PIN changed", "the card swallowed"]
TRANSFERS = ["my transfer delayed", "the payment sent abroad", "my salary paid in", "the wire transfer refused"]
WHEN = ["today", "on Monday", "last week", "this morning", "in the shop", "twice", "again", "in Spain", "at night"]
DISHES = ["soup", "bread", "pasta", "curry", "pancakes", "salad", "risotto", "pie", "stew", "omelette"]
SWEDISH = "Jag skulle gärna vilja veta varför mitt kort blev spärrat när jag handlade mat i affären på"


def requests(seed, count, topics=CARDS + TRANSFERS):
    draw = random.Random(seed)
    return [f"{draw.choice(ASKS)} {draw.choice(topics)} {draw.choice(WHEN)}?" for _ in range(count)]


@pytest.fixture
def command(tmp_path):
    def make(current, scores=None):
        reference = [{"text": text, "liked": at % 10 > 0} for at, text in enumerate(requests(0, 200))]
        rows = [{"messages": [{"role": "user", "content": text}]} for text in current]
        rows = [row | {"liked": score} for row, score in zip(rows, scores, strict=True)] if scores else rows
        files = write_rows(tmp_path / "before.jsonl", reference), write_rows(tmp_path / "now.jsonl", rows)
        return "drift", "--reference", files[0], "--current", files[1]

    return make


def drifted(report):
    return {signal["name"] for signal in report["signals"] if signal["drifted"]}


def test_steady_traffic_and_a_file_against_itself_have_not_drifted(hone, command):
    for current in [requests(1, 200), requests(0, 200)]:
        report = hone(*command(current), "--require", "drifted<=0")
        assert (report["drifted"], report["kind"], drifted(report)) == (False, None, set())
    assert hone(*command(requests(2, 300)), "--sample", 50)["current"] == {"rows": 300, "sampled": 50}


def test_a_new_topic_is_found_with_its_examples_masked(hone, command, tmp_path):
    recipes = [f"<b>Mail a recipe for {dish} {when} to jo@example.org" for dish in DISHES for when in WHEN[:4]]
    given = command(requests(1, 160) + recipes)
    report = hone(*given, "-o", tmp_path / "out.json")
    assert report["drifted"] and report["kind"] == "data" and 0.1 < report["signals"][0]["share"] <= 0.2
    assert len(report["examples"]) == 10 and all("recipe" in own["text"] for own in report["examples"])
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;Mail" in page and "jo@" not in page + (tmp_path / "out.json").read_text()
    assert not hone(*given, "--min-share", 0.5)["drifted"]
    failure(*given, "--require", "drifted<=0", code=3)


@pytest.mark.parametrize(
    "current, signal",
    [
        (requests(1, 200, TRANSFERS), "mix"),
        ([f"{text} {text}" for text in requests(1, 200)], "length"),
        (requests(1, 160) + [f"{SWEDISH} {at}" for at in range(40)], "language"),
    ],
)
def test_each_shift_has_its_signal(hone, command, current, signal):
    assert signal in drifted(hone(*command(current)))


def test_scores_that_fall_on_steady_inputs_are_concept_drift(hone, command):
    report = hone(*command(requests(1, 200), [True, False, None, None] * 50), "--score-field", "liked")
    assert (report["kind"], drifted(report)) == ("concept", {"score"})
    assert {own["value"] for own in report["examples"]} == {0}
    assert not hone(*command(requests(1, 200), [True] * 200), "--score-field", "liked")["drifted"]


def test_too_little_or_a_wrong_name_is_refused(command):
    assert "has 5 texts" in failure(*command(requests(1, 5)))
    assert '"likes"' in failure(*command(requests(1, 50)), "--score-field", "likes")
    assert "unfamiliar" in failure(*command(requests(1, 50)), "--require", "accuracy>=1", code=2)
