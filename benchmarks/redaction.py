#!/usr/bin/env python3
"""Score `hone data redact --spans` by word on presidio-research's synthetic rows. Further options go to hone.

A word is personal if a labelled span touches it, and found if a span of hone's does, of whatever type.
When you change the detector, look only at rows of even templates, so that the odd ones stay a fair test.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from curation import HONE, rows

WORDS = {"runs of letters and digits": r"\w+", "what blanks part": r"\S+"}


def score(marked: list[Any], word: str) -> tuple[float, float, dict[str, str]]:
    found, all_of, false = Counter[str](), Counter[str](), 0
    for row in marked:
        for start, end in (match.span() for match in re.finditer(word, row["full_text"])):
            kinds = [
                own["entity_type"]
                for own in row["spans"]
                if own["start_position"] < end and start < own["end_position"]
            ]
            is_found = any(own["start"] < end and start < own["end"] for own in row["pii"])
            all_of.update(kinds[:1])
            found.update(kinds[:1] * is_found)
            false += is_found and not kinds
    by_type = {kind: f"{found[kind] / count:.2f} of {count}" for kind, count in all_of.most_common()}
    return found.total() / all_of.total(), found.total() / (found.total() + false), by_type


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "marked.jsonl")
        command = [HONE, "data", "redact", args.rows, "--text-field", "full_text", "--spans", "-o", output, "--json"]
        report = json.loads(subprocess.check_output([*command, *options]))
        marked = list(rows(output))
    print(f"{len(marked)} rows in {report['provenance']['seconds']} s")
    unseen = [row for row in marked if int(row["template_id"]) % 2]
    for name, word in WORDS.items():
        (recall, precision, by_type), odd = score(marked, word), score(unseen, word)
        print(f"Words as {name}: recall {recall:.3f}, precision {precision:.3f}\n  {by_type}")
        print(f"  On the odd templates: {odd[0]:.3f} and {odd[1]:.3f}")


if __name__ == "__main__":
    main()
