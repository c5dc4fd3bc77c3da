"""Files that other programs wrote, and files that crash or hang a parser."""

import docx
import pytest
from fpdf import FPDF
from tokenizers import Tokenizer

from conftest import failure, write_files


@pytest.fixture
def passages(hone, tmp_path):
    def index(path, *options):
        hone("index", path, "-o", tmp_path / "kb", *options)
        hits = hone("search", tmp_path / "kb", "all", "--mode", "vector", "--no-rerank", "-k", 1000)["hits"]
        return [
            (own["heading"], own["page"], own["text"])
            for own in sorted(hits, key=lambda own: (own["id"], own["chunk"]))
        ]

    return index


def test_a_pdf_keeps_its_pages_and_bookmarks(passages, tmp_path):
    pdf = FPDF()
    pdf.set_font("helvetica")
    for level, title, text in [(0, "Leave", "Ask your manager."), (1, "Sick days", "Call the café first.")]:
        pdf.add_page()
        pdf.start_section(title, level)
        pdf.multi_cell(0, 10, f"{title}\n{text}")
    pdf.output(tmp_path / "a.pdf")
    assert passages(tmp_path / "a.pdf") == [
        ("Leave", 1, "Ask your manager."),
        ("Leave > Sick days", 2, "Call the café first."),
    ]


def test_word_html_and_markdown_give_the_same_passages(passages, tmp_path):
    word = docx.Document()
    word.add_heading("Leave", 1)
    word.add_paragraph("Ask ").add_run("Tom & Jo.").bold = True
    word.add_heading("Days", 2)
    for cell, text in zip(word.add_table(2, 2)._cells, ["", "Days", "Sick", "10"], strict=True):
        cell.text = text
    word.save(tmp_path / "a.docx")
    html = "<nav>Home</nav><script>'<p>'</script><h1>Leave</h1><p>Ask\n <b>Tom&nbsp;&amp; Jo.</b><h2>Days</h2>"
    html += "<table><tr><th><th>Days<tr><td><p>Sick</p><td>10</table>"
    markdown = "# Leave\r\nAsk **Tom & Jo.**\r\n\r\n## Days\r\n\r\n| | Days |\r\n|--|--|\r\n| Sick | 10 |"
    write_files(tmp_path, {"a.html": html, "a.md": "\ufeff" + markdown})
    expected = [("Leave", None, "Ask Tom & Jo."), ("Leave > Days", None, "| Days\nSick | 10")]
    for name in ["a.docx", "a.html", "a.md"]:
        assert passages(tmp_path / name, "--prune") == expected, name


def test_a_tables_rows_are_documents(passages, tmp_path):
    write_files(tmp_path, {"a.csv": 'sku,name,price\nA1,"Nail, long",3\nB2,Screw,\n'})
    assert passages(tmp_path / "a.csv", "--id-field", "sku") == [
        (None, None, "name: Nail, long\nprice: 3"),
        (None, None, "name: Screw"),
    ]
    assert [own[2] for own in passages(tmp_path / "a.csv", "--text-field", "name")] == ["Nail, long", "Screw"]
    assert "body" in failure("index", tmp_path / "a.csv", "-o", tmp_path / "other", "--text-field", "body")


def test_chunks_fit_the_models_tokenizer_and_end_with_sentences(passages, tmp_path):
    sentences = [f"Sentence {n} has {'rather unpronounceable ' * (n % 4)}words." for n in range(60)]
    found = passages(write_files(tmp_path, {"a.md": "# Title\n" + " ".join(sentences)}) / "a.md", "--chunk-tokens", 48)
    tokenizer = Tokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokenizer.no_padding()
    lengths = [len(tokenizer.encode(f"{heading}\n{text}", add_special_tokens=False)) for heading, _, text in found]
    assert 36 < max(lengths) <= 48 and all(any(own in text for *_, text in found) for own in sentences)


def pdf_of_forms(forms):
    """A page that draws the first form. Each is given as the places of those that it draws."""
    resources = "/Resources<</XObject<<" + "".join(f"/F{at} {at + 5} 0 R" for at in range(len(forms))) + ">>>>"
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "<</Type/Pages/Kids[3 0 R]/Count 1>>"]
    objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]/Contents 4 0 R{resources}>>")
    for drawn in [[0], *forms]:
        stream = " ".join(f"/F{at} Do" for at in drawn)
        objects.append(f"<</Subtype/Form/Length {len(stream)}{resources}>>\nstream\n{stream}\nendstream")
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, own in enumerate(objects, 1):
        text, table = f"{text}{number} 0 obj\n{own}\nendobj\n", f"{table}{len(text):010} 00000 n \n"
    size = len(objects) + 1
    return f"{text}xref\n0 {size}\n{table}trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n"


def test_a_file_that_crashes_or_hangs_its_parser_is_reported_and_the_rest_go_on(hone, tmp_path):
    files = {
        "a.txt": "First.",
        "b.pdf": pdf_of_forms([[0]]),
        "c.pdf": pdf_of_forms([[n, n] for n in range(1, 50)] + [[]]),
    }
    docs = write_files(tmp_path / "docs", files | {"d.docx": "PK", "e.txt": "Last.", "f.png": ""})
    changes = hone("index", docs, "-o", tmp_path / "kb", "--timeout", "3s")
    failed = {own["source"]: own["message"] for own in changes["failed"]}
    assert (changes["added"], changes["left_out"], len(failed)) == (2, ["docs/f.png"], 3)
    assert "crashed" in failed["docs/b.pdf"] and "--timeout" in failed["docs/c.pdf"] and "DOCX" in failed["docs/d.docx"]


def test_a_file_that_is_no_index_is_left_alone(tmp_path):
    write_files(tmp_path, {"a.txt": "A text.", "notes.txt": "Mine. " * 50})
    assert "not one of hone's indexes" in failure("index", tmp_path / "a.txt", "-o", tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "Mine. " * 50
