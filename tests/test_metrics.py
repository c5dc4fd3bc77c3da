"""`hone eval text` and `labels` against the tools that define their figures, and Parquet against pyarrow."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import jiwer
import nltk
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import sacrebleu
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics

from conftest import HONE, ROOT, write_rows

ODD_WORDS = "1,000.50 3-4 U.S. don't e-mail &amp; (sic) ... Café naïve 東京 a.,b -5 end- <skipped> $9 İ x\x1fy".split(
    " "
)
ENDINGS = ["", "", "s", "ed", "ing", "ly", "ies", "ness", "ational", "ally", "ied"]


@pytest.fixture(scope="module")
def wordnet(tmp_path_factory):
    assert "WNSEARCHDIR" in os.environ, "these tests need WordNet's folder in WNSEARCHDIR"
    home = tmp_path_factory.mktemp("nltk")
    folder = shutil.copytree(Path(os.environ["WNSEARCHDIR"]), home / "corpora/wordnet")
    # Debian leaves this list out, and METEOR has no use for its names.
    (folder / "lexnames").write_text("".join(f"{number:02}\tunnamed\t1\n" for number in range(45)))
    nltk.data.path.insert(0, str(home))
    return nltk.corpus.wordnet


def texts(wordnet, count):
    """Each row is three rewordings of a passage: with synonyms, other endings, gaps and odd tokens."""
    rng, words = random.Random(1), (ROOT / "LICENSE-APACHE").read_text().split()
    lemmas = sorted(name for name in wordnet.all_lemma_names() if name.isalpha())

    def reword(word):
        synonyms = [name for sense in wordnet.synsets(word) for name in sense.lemma_names()] or [word]
        choices = [word, rng.choice(synonyms), word + rng.choice(ENDINGS), rng.choice(ODD_WORDS), ""]
        return rng.choices(choices, [6, 2, 3, 1, 1])[0]

    for _ in range(count):
        start = rng.randrange(len(words))
        passage = words[start : start + rng.randrange(1, 20)] + rng.sample(lemmas, 6)
        said, *right = (" ".join(filter(None, map(reword, passage))) for _ in range(3))
        yield {"said": said, "first": right[0], "second": right[1]}


@pytest.mark.parametrize("fields, stems", [(["first"], False), (["first", "second"], True)])
def test_text_metrics_equal_the_reference_tools(fields, stems, hone, wordnet, tmp_path):
    rows = [*texts(wordnet, 600), {"said": "", "first": "a b", "second": "c"}]
    options = ["--prediction", "said", "--reference", *fields, *["--rouge-stems"] * stems]
    found = hone("eval", "text", "--data", write_rows(tmp_path / "rows.jsonl", rows), *options)
    said, columns = [row["said"] for row in rows], [[row[field] for row in rows] for field in fields]
    pairs = list(zip(said, zip(*columns, strict=True), strict=True))
    rouge = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=stems)
    scores = [rouge.score_multi(right, text) for text, right in pairs]
    expected = {
        "bleu": sacrebleu.corpus_bleu(said, columns).score,
        "chrf": sacrebleu.corpus_chrf(said, columns).score,
        "meteor": np.mean([meteor_score([one.split() for one in right], text.split()) for text, right in pairs]),
    }
    for ours, theirs in [("rouge1", "rouge1"), ("rouge2", "rouge2"), ("rouge_l", "rougeL")]:
        expected[ours] = np.mean([score[theirs].fmeasure for score in scores])
    if len(fields) == 1:
        expected["wer"] = jiwer.wer(*([" ".join(text.split()) for text in column] for column in [columns[0], said]))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert all(found["intervals"][name][0] < found[name] < found["intervals"][name][1] for name in expected)


def test_short_texts_are_smoothed_as_sacrebleu_does_and_squad_ignores_articles(hone, tmp_path):
    for said, right in [("the cat sat down", "the dog sat up now"), ("a b", "a b"), ("x y z w", "q")]:
        data = write_rows(tmp_path / "rows.jsonl", [{"said": said, "right": right}])
        found = hone("eval", "text", "--data", data, "--prediction", "said", "--reference", "right")
        expected = [sacrebleu.corpus_bleu([said], [[right]]).score, sacrebleu.corpus_chrf([said], [[right]]).score]
        assert [found["bleu"], found["chrf"]] == pytest.approx(expected)
    rows = [{"said": "The Cat!", "right": ["dog", "cat"]}, {"said": "a big red cat", "right": ["cat"]}]
    found = hone("eval", "text", "--data", write_rows(data, rows), "--prediction", "said", "--reference", "right")
    assert (found["exact_match"], found["f1"]) == (0.5, 0.75)


@pytest.mark.parametrize("classes", [2, 12])
def test_label_metrics_equal_scikit_learns(classes, hone, tmp_path):
    rng = np.random.default_rng(classes)
    truth = rng.choice(classes, 700, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    # Few distinct values, so that scores tie.
    weights = rng.integers(1, 6, (700, classes)) + 2 * np.eye(classes)[truth]
    scores = weights / weights.sum(axis=1, keepdims=True)
    said = np.maximum(scores.argmax(axis=1), classes > 2)
    given, average = (scores[:, 1], "binary") if classes == 2 else (scores, "macro")
    columns = {"truth": truth.tolist(), "said": said.tolist(), "score": given.tolist()}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    options = ["--prediction", "said", "--reference", "truth", "--score", "score"]
    found = hone("eval", "labels", "--data", tmp_path / "rows.parquet", *options)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, said, average=average, zero_division=0)
    expected = {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "accuracy": metrics.accuracy_score(truth, said),
        "f1_macro": metrics.f1_score(truth, said, average="macro"),
        "f1_weighted": metrics.f1_score(truth, said, average="weighted"),
        "roc_auc": metrics.roc_auc_score(truth, given, multi_class="ovr"),
        "pr_auc": metrics.average_precision_score(truth, given),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert found["confusion_matrix"] == metrics.confusion_matrix(truth, said).tolist()


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4"])
def test_parquet_gives_what_jsonl_gives(compression, hone, tmp_path):
    rows = [{"said": f"é {n}", "right": {"texts": [f"é {n % 7}", "b"][: 1 + n % 2]}, "day": None} for n in range(50)]
    table = pyarrow.Table.from_pylist(rows).append_column("at", pyarrow.array(range(50), pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", compression=compression, row_group_size=16)
    options = ["--prediction", "said", "--reference", "right.texts", "--wordnet", "none"]
    found = [
        hone("eval", "text", "--data", path, *options)
        for path in [tmp_path / "rows.parquet", write_rows(tmp_path / "rows.jsonl", rows)]
    ]
    first, second = ([(row["id"], row["values"]) for row in report["results"][0]] for report in found)
    assert first == second and len(first) == 50


def test_a_damaged_parquet_file_is_an_error_and_no_panic(tmp_path):
    path, rng, refused = tmp_path / "rows.parquet", random.Random(3), 0
    pyarrow.parquet.write_table(pyarrow.table({"a": ["x", "y"] * 9, "b": [["x"]] * 18}), path, compression="none")
    whole = path.read_bytes()
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole) // 2)] = rng.randrange(256)
        path.write_bytes(damaged)
        command = [HONE, "eval", "labels", "--data", path, "--prediction", "a", "--reference", "b.0"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
        assert done.returncode in [0, 1] and "panicked" not in done.stderr, done.stderr
        refused += done.returncode
    assert refused > 10
