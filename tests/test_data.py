"""What `hone data` and `hone tokenizer` write, as other libraries read it, and the default models on real sentences."""

import csv
import json

import pyarrow.parquet
import pytest
from conftest import REAL_MODEL, write_rows
from tokenizers import Tokenizer

from curation import rows

ROWS = [
    {"text": 'a, "b"\nc é', "id": 2**53 + 1, "score": 0.5, "ok": True, "tags": ["x"], "meta": {"n": 1}},
    {"text": "=SUM(A1)", "id": None, "score": 2, "ok": False, "tags": [], "meta": {"n": None}},
]
SENTENCES = [f"Take {dose} mg of hydrochlorothiazide with your {meal}." for dose in range(60) for meal in ["tea", "lunch"]]


def test_tables_open_in_arrow_and_python(hone, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", ROWS)
    for ending in ["parquet", "csv"]:
        hone("data", "convert", source, "-o", tmp_path / f"out.{ending}")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == ROWS
    with open(tmp_path / "out.csv", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["text"] for row in cells] == [ROWS[0]["text"], "'=SUM(A1)"]
    assert (int(cells[0]["id"]), json.loads(cells[0]["tags"])) == (2**53 + 1, ["x"])


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_a_trained_tokenizer_loads_and_is_the_same_each_time(hone, tmp_path, kind):
    source = write_rows(tmp_path / "in.jsonl", [{"text": text} for text in SENTENCES])
    for name in "ab":
        hone("tokenizer", "train", source, "--type", kind, "--vocab-size", 400, "-o", tmp_path / name)
    assert (tmp_path / "a/tokenizer.json").read_bytes() == (tmp_path / "b/tokenizer.json").read_bytes()
    tokenizer = Tokenizer.from_file(str(tmp_path / "a/tokenizer.json"))
    ids = tokenizer.encode("with hydrochlorothiazide", add_special_tokens=False).ids
    assert len(ids) <= 4 and tokenizer.decode(ids) == "with hydrochlorothiazide"


def test_a_new_term_is_one_token_and_counts_agree(hone, tmp_path):
    (tmp_path / "terms.txt").write_text("hydrochlorothiazide\n")
    hone("tokenizer", "extend", REAL_MODEL, "--terms", tmp_path / "terms.txt", "-o", tmp_path / "grown")
    tokenizer = Tokenizer.from_file(str(tmp_path / "grown/tokenizer.json"))
    ids = tokenizer.encode("Take hydrochlorothiazide now").ids
    assert len(ids) == 3 and tokenizer.decode(ids) == "Take hydrochlorothiazide now"
    source = write_rows(tmp_path / "in.jsonl", [{"text": text} for text in SENTENCES])
    report = hone("data", "profile", source, "--model", tmp_path / "grown")
    assert report["lengths"]["tokens"]["total"] == sum(len(tokenizer.encode(text)) for text in SENTENCES)


def test_names_are_found_anywhere_in_a_long_text(hone, tmp_path):
    sentence = "😀 Then Angela Merkel flew to Lisbon, where Siemens paid for lunch. "
    text = "".join("the day went by and " * (turn % 7) + sentence for turn in range(40))
    hone("data", "redact", write_rows(tmp_path / "in.jsonl", [{"text": text}]), "--spans", "-o", tmp_path / "out.jsonl")
    (row,) = rows(tmp_path / "out.jsonl")
    found = [(row["text"][span["start"] : span["end"]], span["type"]) for span in row["pii"]]
    assert found == [("Angela Merkel", "PERSON"), ("Lisbon", "LOCATION"), ("Siemens", "ORGANIZATION")] * 40


def test_names_are_found_without_capitals_and_titles_of_works_are_spared(hone, tmp_path):
    texts = ["hi, this is maria kowalczyk from toronto", "A Danish friend lent me Gone with the Wind."]
    hone("data", "redact", write_rows(tmp_path / "in.jsonl", texts), "-o", tmp_path / "out.jsonl")
    expected = ["hi, this is [PERSON] from [LOCATION]", "A [NATIONALITY] friend lent me Gone with the Wind."]
    assert [row["text"] for row in rows(tmp_path / "out.jsonl")] == expected
