"""One suite for both stores, with the real embedder and cross-encoder."""

import itertools
import json
import math
import random
import subprocess
import time
from contextlib import contextmanager

import pytest

from conftest import HONE, chat, failure, text_of, write_files, write_rows
from postgres import running_postgres

HANDBOOK = {
    "leave.md": "# Leave\n\n## Holidays\n\nStaff get 25 days of holiday a year.\n\n## Sick days\n\nCall before nine.\n",
    "site/canteen.txt": "The canteen opens at half past seven and serves soup.",
    "site/parking.txt": "Bicycles are parked behind the workshop.",
}
HOLIDAYS = "How many days of holiday do staff get?"
PAY = "How much does the director earn?"
ROWS = [
    {"id": "pay", "text": "The director earns 98000 crowns a year.", "who": "board, hr", "year": 2024},
    {"id": "door", "text": "The director has the office by the door.", "who": "", "year": 2023},
    {"id": "plan", "text": "The director plans to buy a rival.", "who": "board", "year": 2024},
]
NAMES = (f"kb{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def kb(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "kb"
    return f"{request.getfixturevalue('postgres').url}#{next(NAMES)}"


@pytest.fixture
def docs(hone, kb, tmp_path):
    folder = write_files(tmp_path / "docs", HANDBOOK)
    assert counts(hone("index", folder, "-o", kb)) == (3, 0, 0, 0, 4)
    return folder


@pytest.fixture
def labelled(hone, kb, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    hone("index", rows, "-o", kb, "--label-field", "who")
    return rows


def counts(changes):
    return tuple(changes[key] for key in ["added", "updated", "removed", "unchanged", "chunks_embedded"])


def ids(found):
    return [hit["id"] for hit in found["hits"]]


def test_a_hit_keeps_its_place_and_each_mode_finds_its_own(hone, kb, docs):
    first = hone("search", kb, HOLIDAYS)["hits"][0]
    assert (first["id"], first["heading"]) == ("docs/leave.md", "Leave > Holidays")
    assert first["text"] == "Staff get 25 days of holiday a year." and first["score"] > 0.99
    assert ids(hone("search", kb, "bike storage", "--mode", "bm25", "--no-rerank")) == []
    assert ids(hone("search", kb, "bike storage", "--no-rerank"))[0] == "docs/site/parking.txt"
    assert ids(hone("search", kb, "bicycle parking", "--mode", "bm25", "--no-rerank")) == ["docs/site/parking.txt"]
    assert sorted(ids(hone("search", kb, HOLIDAYS, "--where", "source=docs/site"))) == [
        "docs/site/canteen.txt",
        "docs/site/parking.txt",
    ]


def test_a_second_run_does_only_what_changed_and_ends_as_a_fresh_index(hone, kb, docs, tmp_path):
    assert counts(hone("index", docs, "-o", kb)) == (0, 0, 0, 3, 0)
    (docs / "site/parking.txt").unlink()
    write_files(docs, {"leave.md": HANDBOOK["leave.md"].replace("25", "30"), "pets.txt": "Staff may bring a dog."})
    assert counts(hone("index", docs, "-o", kb)) == (1, 1, 1, 1, 2)
    hone("index", docs, "-o", tmp_path / "fresh")
    for mode in ["bm25", "vector"]:
        search = ["staff days 25 30 bicycles soup", "--mode", mode, "--no-rerank"]
        updated, fresh = (hone("search", index, *search)["hits"] for index in [kb, tmp_path / "fresh"])
        assert updated == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in fresh]


def test_bm25_scores_follow_the_formula(hone, kb, tmp_path):
    draw = random.Random(1)
    texts = [[f"w{draw.randrange(12)}" for _ in range(draw.randrange(1, 30))] for _ in range(40)]
    rows = [{"id": at, "text": " ".join(words)} for at, words in enumerate(texts)]
    hone("index", write_rows(tmp_path / "rows.jsonl", rows), "-o", kb)

    def score(word, words):
        having, length = sum(word in own for own in texts), len(words) * len(texts) / sum(map(len, texts))
        weight = math.log(1 + (len(texts) - having + 0.5) / (having + 0.5))
        return weight * words.count(word) * 2.2 / (words.count(word) + 1.2 * (0.25 + 0.75 * length))

    expected = {str(at): own for at, words in enumerate(texts) if (own := score("w1", words) + score("w7", words))}
    hits = hone("search", kb, "w1 w7", "--mode", "bm25", "--no-rerank", "-k", 40)["hits"]
    assert {hit["id"]: hit["score"] for hit in hits} == pytest.approx(expected, rel=1e-4)


def test_quotes_and_operators_are_plain_text(hone, kb, docs):
    for query in [
        '"soup',
        "NOT soup",
        "-soup*",
        "text:soup NEAR(",
        "soup'); DROP TABLE hone_chunks; --",
        "!soup $1 \\",
    ]:
        assert ids(hone("search", kb, query, "--mode", "bm25", "--no-rerank")) == ["docs/site/canteen.txt"], query
    assert ids(hone("search", kb, "soup", "--where", "source=' OR 1=1 --")) == []


def test_another_embedding_model_is_refused(kb, docs, tiny_models):
    for command in [["index", docs, "-o", kb], ["search", kb, "soup"]]:
        error = failure(*command, "--embedder", tiny_models / "bert", *["--no-rerank"] * (command[0] == "search"))
        assert "all-MiniLM-L6-v2" in error and "hunter2" not in error


def test_labels_and_filters_apply_before_ranking(hone, kb, tmp_path):
    crowd = [{"id": n, "text": f"The director earns {n} crowns.", "who": "board", "year": 2024} for n in range(150)]
    rows = write_rows(tmp_path / "rows.jsonl", crowd + ROWS)
    hone("index", rows, "-o", kb, "--label-field", "who", *["--hnsw"] * isinstance(kb, str))
    for mode in ["bm25", "vector", "hybrid"]:
        assert ids(hone("search", kb, PAY, "--mode", mode, "--label", "hr")) == ["pay", "door"]
        assert ids(hone("search", kb, PAY, "--mode", mode, "--where", "year=2023")) == ["door"]
    assert ids(hone("search", kb, PAY, "--label")) == ["door"]
    assert "access labels" in failure("index", rows, "-o", kb, code=2)
    assert "no passage has the field yaer" in failure("search", kb, PAY, "--where", "yaer=2023", code=2)


def test_renaming_opens_no_labelled_file_and_leaves_no_open_copy(hone, kb, tmp_path):
    pay = write_files(tmp_path / "pay", {"a.md": "The bonus is large."})
    hone("index", pay, "-o", kb)
    private = pay.rename(tmp_path / "private")
    assert hone("index", private, "-o", kb, "--label", "hr")["removed"] == 1
    (private / "a.md").rename(private / "b.md")
    assert "renamed" in failure("index", private, "-o", kb, code=2)
    assert ids(hone("search", kb, "bonus", "--no-rerank", "--label")) == []
    hone("index", private, "-o", kb, "--label", "hr")
    [note] = hone("index", private, "-o", kb, "--label", "staff")["notes"]
    assert note["message"] == "its labels were hr, and are now staff"


def test_a_table_keeps_its_columns_and_names_its_open_rows(hone, kb, tmp_path):
    rows = [{"key": "k", "body": "Tea is free.", "acl": acl} for acl in ["hr", ""]]
    command = ["index", write_rows(tmp_path / "t.jsonl", rows), "-o", kb, "--label-field", "acl"]
    notes = [own["message"] for own in hone(*command, "--text-field", "body", "--id-field", "key")["notes"]]
    assert notes == ["1 rows have no label, and so are open to all", "1 rows have the id of an earlier one"]
    assert hone(*command)["unchanged"] == 1


def test_a_key_never_sees_a_passage_outside_its_labels(serve, mock, kb, labelled):
    mock.reply = lambda prompt, _: prompt
    keys = ["--api-key", "guest,clerk", "--key-labels", "clerk=hr"]
    with serve(mock.url, "--index", kb, "--min-score", 0, *keys) as server:
        for key, seen in [("clerk", {"pay", "door"}), ("guest", {"door"})]:
            headers, mock.asked = {"authorization": f"Bearer {key}"}, []
            messages, widened = [{"role": "user", "content": PAY}], {"filters": {"id": ["pay", "door", "plan"]}}
            answers = [
                server.send("/v1/search", {"query": PAY} | widened, headers),
                chat(server, PAY, headers=headers, retrieval=widened),
                chat(server, PAY, headers=headers, stream=True),
                server.send("/v1/completions", {"prompt": PAY}, headers),
                server.send("/v1/responses", {"input": PAY}, headers),
                server.send("/v1/messages", {"messages": messages, "max_tokens": 99}, headers),
            ]
            for text in [answer.text for answer in answers] + [json.dumps(mock.asked)]:
                assert {row["id"] for row in ROWS if row["text"] in text} == seen, text
        assert chat(server, PAY, headers=headers, retrieval={"labels": ["hr"]}).status == 400
        assert server.send("/v1/search", {"query": PAY, "labels": ["hr"]}, headers).status == 400


def test_answers_cite_mark_what_is_unsupported_and_abstain(hone, serve, mock, kb, docs):
    mock.reply = lambda *_: "Staff get 25 days of holiday [3]. They also get 4 cars."
    expected = "Staff get 25 days of holiday. [1] They also get 4 cars. [unsupported]"
    asked = hone("ask", kb, mock.url, HOLIDAYS)
    assert (asked["answer"], asked["citations"][0]["heading"]) == (expected, "Leave > Holidays")
    assert [own["supported"] for own in asked["sentences"]] == [True, False]
    with serve(mock.url, "--index", kb) as server:
        whole, streamed = chat(server, HOLIDAYS), chat(server, HOLIDAYS, stream=True)
        assert text_of(whole) == text_of(streamed) == expected
        assert whole.json()["citations"] == streamed.events()[-1]["citations"] == asked["citations"]
        mock.asked, unknown = [], "Who won the battle of Hastings?"
        assert chat(server, unknown).json()["abstained"] and hone("ask", kb, mock.url, unknown)["abstained"]
        assert mock.asked == [] and server.metric("hone_retrievals_total", "empty") == 1
        write_files(docs, {"history.txt": "William of Normandy won the battle of Hastings."})
        hone("index", docs, "-o", kb)
        assert chat(server, unknown).json()["citations"][0]["id"] == "docs/history.txt"


def test_an_entailment_model_passes_a_paraphrase_and_not_a_rearrangement(hone, mock, tmp_path):
    docs = write_files(tmp_path / "docs", {"a.txt": "The dog chased the cat up a tree."})
    hone("index", docs, "-o", tmp_path / "kb")
    mock.reply = lambda *_: "An animal was pursued. The cat chased the dog."
    for checker, expected in [([], [False, True]), (["--checker", "cross-encoder/nli-MiniLM2-L6-H768"], [True, False])]:
        asked = hone("ask", tmp_path / "kb", mock.url, "What did the dog chase?", *checker)
        assert [own["supported"] for own in asked["sentences"]] == expected


@contextmanager
def down(kb, request):
    if isinstance(kb, str):
        request.getfixturevalue("postgres").stop()
        try:
            yield
        finally:
            request.getfixturevalue("postgres").start()
    else:
        moved = kb.rename(kb.with_name("moved"))
        yield
        moved.rename(kb)


def test_a_store_that_is_down_gives_an_error_and_no_answer(serve, mock, kb, docs, request):
    mock.reply = lambda *_: "Staff get 25 days of holiday."
    with serve(mock.url, "--index", kb) as server:
        server.json("/health")
        with down(kb, request):
            for answer in [chat(server, HOLIDAYS), chat(server, HOLIDAYS, stream=True)]:
                assert (answer.status, answer.json()["error"]["code"]) == (503, "index_unavailable")
            error = failure("ask", kb, mock.url, HOLIDAYS)
            assert "the index" in error and "hunter2" not in error + "".join(server.log) and mock.asked == []
        assert text_of(chat(server, HOLIDAYS)).endswith("[1]")


def test_a_kill_at_any_time_leaves_the_last_good_index(hone, kb, tiny_models, tmp_path):
    def index(edition):
        rows = [{"id": n, "text": f"{edition} item {n} " + "word " * (n % 9)} for n in range(1000)]
        return ["index", write_rows(tmp_path / "rows.jsonl", rows), "-o", kb, "--embedder", tiny_models / "bert"]

    def editions():
        hits = hone("search", kb, "item", "--mode", "bm25", "--no-rerank", "-k", 1000)["hits"]
        assert len(hits) == 1000
        return {hit["text"].split()[0] for hit in hits}

    hone(*index("first"))
    started = time.monotonic()
    hone(*index("second"))
    seconds, last, undone = time.monotonic() - started, "second", 0
    for step in range(1, 13):
        with subprocess.Popen([HONE, *map(str, index(f"e{step}"))], stdout=subprocess.DEVNULL) as job:
            time.sleep(seconds * step / 12)
            job.kill()
        [found] = editions()
        assert found in [last, f"e{step}"]
        last, undone = found, undone + (found == last)
    hone(*index("final"))
    assert editions() == {"final"} and undone > 0


def test_eval_scores_each_stage_apart(hone, mock, kb, docs, tmp_path):
    def reply(prompt, _):
        if '"statements"' in prompt:
            return json.dumps({"statements": ["Staff get 25 days.", "Staff get cars."]})
        if '"follows"' in prompt:
            return json.dumps({"follows": "cars" not in prompt})
        if '"noncommittal"' in prompt:
            return json.dumps({"question": HOLIDAYS, "noncommittal": False})
        return "Staff get 25 days of holiday. They get cars."

    rows = [
        {"question": HOLIDAYS, "passage_id": "docs/leave.md"},
        {"question": "Who won at Hastings?", "passage_id": []},
    ]
    mock.reply = reply
    found = hone("eval", "rag", kb, mock.url, "--data", write_rows(tmp_path / "q.jsonl", rows), "-o", tmp_path / "out")
    whole = [
        "recall_at_1",
        "mrr",
        "ndcg",
        "context_precision",
        "context_recall",
        "right_abstention",
        "answer_relevancy",
    ]
    expected = dict.fromkeys(whole, 1) | {"wrong_abstention": 0, "faithfulness": 0.5, "supported_sentences": 0.5}
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert [found["stages"][name]["mrr"] for name in ["bm25", "vector", "fused", "reranked"]] == [1] * 4
