"""What `embed` writes, read by NumPy."""

import json

import numpy as np

from conftest import fixture_of


def test_numpy_reads_the_vectors_of_sentence_transformers_from_our_file(hone, scratch):
    expected = fixture_of("real_embedder")
    (scratch / "texts.jsonl").write_text(
        "".join(json.dumps({"text": case["text"]}) + "\n" for case in expected["cases"])
    )
    summary = hone("embed", expected["model"], "--file", "texts.jsonl", "--truncate", "-o", "vectors.npy")
    vectors = np.array([case["result"] for case in expected["cases"]])
    np.testing.assert_allclose(np.load(scratch / "vectors.npy"), vectors, atol=2e-5)
    np.testing.assert_allclose(summary["similarities"], vectors @ vectors.T, atol=1e-4)
