"""Documents from WikiText and Dolly, and copies that are damaged to any degree, so that each rule has close calls."""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path

Damage = Callable[[str, random.Random], str]
STOP_WORDS = re.compile(r"\b(the|be|to|of|and|that|have|with)\b")
BOILERPLATE = ["Please enable JavaScript to go on.", "Read our privacy policy first.", "Home", "See note [3] below."]


def documents(data: Path) -> list[str]:
    """`data` has wikitext2/wiki.valid.raw and dolly/train.jsonl."""
    sections = re.split(r"(?m)^ (?:= )+.*(?: =)+ $", (data / "wikitext2/wiki.valid.raw").read_text())
    unspaced = [re.sub(r" @(.)@ | ([,.;:)]|'s)|(\() ", lambda own: own[own.lastindex or 0], text) for text in sections]
    articles = ["\n".join(filter(None, map(str.strip, text.splitlines()))) for text in unspaced]
    rows = [json.loads(line) for line in (data / "dolly/train.jsonl").read_text().splitlines()]
    answers = ["\n\n".join(filter(None, [row["instruction"], row["context"], row["response"]])) for row in rows]
    return [text for text in articles + answers if text.strip()]


def sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", text)


def each(cut: Callable[[str], list[str]], glue: str, change: Callable[[str], str], most: float = 1) -> Damage:
    def damage(text: str, rng: random.Random) -> str:
        share = rng.uniform(0, most)
        return glue.join(change(part) if rng.random() < share else part for part in cut(text))

    return damage


def repeated(glue: str, letters: int) -> Damage:
    def damage(text: str, rng: random.Random) -> str:
        parts = sentences(text)
        return glue.join(parts + [rng.choice(parts)[:letters]] * rng.randint(2, len(parts) // 2 + 2))

    return damage


def echoed(words: int) -> Damage:
    """Says runs of so many words twice."""

    def damage(text: str, rng: random.Random) -> str:
        plain, share = text.split(), rng.uniform(0.05, 0.35)
        runs = [" ".join(plain[at : at + words]) for at in range(0, len(plain), words)]
        return " ".join(runs + [f"{run} {rng.choice(plain)}" for run in runs if rng.random() < share])

    return damage


def wrapped(widest: int) -> Damage:
    def damage(text: str, rng: random.Random) -> str:
        words, width = re.findall(r"\w+", text), rng.randint(3, widest)
        return "\n".join(" ".join(words[at : at + width]) + "." for at in range(0, len(words), width))

    return damage


def listed(text: str, rng: random.Random) -> str:
    """Lines of three long words, which only the share of line breaks objects to."""
    words = [word for word in re.findall(r"[a-z]+", text) if len(word) > 4]
    lines = [" ".join(rng.choice(words) + rng.choice(words)[: rng.randint(3, 5)] for _ in "abc") for _ in range(40)]
    return "\n".join([line + "." * (at % 6 == 0) for at, line in enumerate(lines)] + ["the end of it"])


DAMAGES: list[Damage] = [
    lambda text, rng: text,
    lambda text, rng: text.lower() + "\n" + rng.choice(BOILERPLATE),
    lambda text, rng: " ".join(text.split()[: rng.randint(30, 80)]),
    lambda text, rng: text + rng.choice([" Lorem ipsum dolor sit amet.", "\nfunction f() { return 1; }"]),
    lambda text, rng: STOP_WORDS.sub("", text),
    lambda text, rng: re.sub(r"[.!?]", "", text),
    each(str.split, " ", lambda word: word[:2]),
    lambda text, rng: re.sub(" ", lambda _: rng.choice([" ", "", ""]), text),
    each(str.split, " ", lambda word: f"#{word}", 0.3),
    each(str.split, " ", lambda word: f"{word}...", 0.3),
    each(str.split, " ", lambda word: f"{word} {sum(word.encode())}", 0.3),
    each(sentences, "\n", lambda line: f"- {line}", 3),
    each(sentences, "\n", lambda line: f"{line}.."),
    each(sentences, "\n", lambda line: line.rstrip(".!?"), 2),
    *(each(str.split, " ", f"{{}} {run}".format, 0.15) for run in ["buy today", "go on now", "it is on us"]),
    *(repeated(glue, letters) for glue in ["\n", "\n\n"] for letters in [25, 1000]),
    *map(echoed, range(4, 11)),
    wrapped(8),
    listed,
]


def damaged_corpus(data: Path, copies: int, seed: int = 0) -> list[str]:
    """Every document, and `copies` for each kind of damage."""
    rng, texts = random.Random(seed), documents(data)
    long = [text for text in texts if len(text) > 700]
    damaged = [damage(rng.choice(long), rng) for damage in DAMAGES for _ in range(copies)]
    words = " ".join(long).split()
    return [*texts, *damaged, " ".join(rng.choices(words, k=110_000))]
