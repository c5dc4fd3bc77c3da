"""What `hone data` and `hone tokenizer` write, as other libraries read it, and the default models on real sentences."""

import csv
import datetime
import decimal
import json
import random

import pyarrow.parquet
import pytest
from tokenizers import Tokenizer

from conftest import REAL_MODEL, write_rows
from curation import rows

ROWS = [
    {"text": 'a, "b"\nc é', "id": 2**53 + 1, "score": 0.5, "ok": True, "tags": ["x"], "meta": {"n": 1}},
    {"text": "=SUM(A1)", "id": None, "score": 2, "ok": False, "tags": [], "meta": {"n": None}},
]
SENTENCES = [
    f"Take {dose} mg of hydrochlorothiazide with your {meal}." for dose in range(60) for meal in ["tea", "lunch"]
]


def test_tables_open_in_arrow_and_python(hone, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", ROWS)
    for ending in ["parquet", "csv"]:
        hone("data", "convert", source, "-o", tmp_path / f"out.{ending}")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == ROWS
    with open(tmp_path / "out.csv", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["text"] for row in cells] == [ROWS[0]["text"], "'=SUM(A1)"]
    assert (int(cells[0]["id"]), json.loads(cells[0]["tags"])) == (2**53 + 1, ["x"])


@pytest.mark.parametrize("as_spark", [False, True])
def test_parquet_columns_keep_their_types(hone, tmp_path, as_spark):
    moment, rng = datetime.datetime(1969, 3, 4, 5, 6, 7, 8000), random.Random(0)
    typed = [
        (pyarrow.int8(), -128),
        (pyarrow.uint32(), 2**32 - 1),
        (pyarrow.uint64(), 2**64 - 1),
        (pyarrow.float32(), 0.1),
        (pyarrow.float16(), 0.5),
        (pyarrow.binary(), b"\xff\x00"),
        (pyarrow.binary(2), b"ab"),
        (pyarrow.date32(), moment.date()),
        (pyarrow.time64("us"), moment.time()),
        (pyarrow.timestamp("ms"), moment),
        (pyarrow.timestamp("us", "UTC"), moment),
        (pyarrow.timestamp("ns"), moment),
        (pyarrow.decimal128(9, 2), decimal.Decimal("-0.05")),
        (pyarrow.decimal128(30, 0), decimal.Decimal(10**29)),
        (pyarrow.int16(), None),
        (pyarrow.list_(pyarrow.struct({"at": pyarrow.int32()})), [{"at": 1}]),
        (pyarrow.list_(pyarrow.float64()), [rng.gauss(0, 1e-9) for _ in range(200)]),
    ]
    columns = {f"c{at}": pyarrow.array([value, None], kind) for at, (kind, value) in enumerate(typed)}
    table = pyarrow.table({"text": ["one", "two"], **columns})
    options = {"use_deprecated_int96_timestamps": as_spark, "store_decimal_as_integer": as_spark, "store_schema": False}
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet", **options)
    hone("data", "curate", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet") == pyarrow.parquet.read_table(tmp_path / "in.parquet")


def test_a_parquet_column_becomes_text_when_it_is_masked(hone, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"phone": [2025550143, None]}), tmp_path / "in.parquet")
    hone("data", "redact", tmp_path / "in.parquet", "--all-fields", "--no-model", "-o", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict() == {"phone": ["[PHONE_NUMBER]", None]}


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
    masked = {
        "hi, this is maria kowalczyk from toronto": "hi, this is [PERSON] from [LOCATION]",
        "I am priya sharma. I am happy.\nThanks,\nsarah connor": "I am [PERSON]. I am happy.\nThanks,\n[PERSON]",
        "PLEASE ASK JOHN SMITH ABOUT IT": "PLEASE ASK [PERSON] ABOUT IT",
        "A Danish friend lent me Gone with the Wind in English.": (
            "A [NATIONALITY] friend lent me Gone with the Wind in English."
        ),
    }
    hone("data", "redact", write_rows(tmp_path / "in.jsonl", list(masked)), "-o", tmp_path / "out.jsonl")
    assert [row["text"] for row in rows(tmp_path / "out.jsonl")] == list(masked.values())
