"""What the user is told: nothing is left out in silence, and their own text stays text."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

# What can befall a question or answer on its way in. None of it happens without a count.
NOTES = {
    "moved": "answers were not at answer_start, and moved to the nearest occurrence",
    "utf-8": "questions count answer_start in UTF-8 bytes, and were read so",
    "utf-16": "questions count answer_start in UTF-16 units, and were read so",
    "no_id": "questions have no id, and get their place in the file, from 1",
    "repeated": "records are exact copies of earlier ones, and are read once",
    "no_sentences": "questions have a context with no sentence marks: they are in no sentence",
    "long_answers": "answers are longer than this model may answer, so it cannot give them whole",
    "unanswerable": "questions have no answer: the right one is to abstain, as in SQuAD 2.0",
    "not_in_context": "questions have an answer that the context lacks: scored, never trained on",
    "partly_in_context": "questions have some answers that the context lacks: those only score",
    "cut_questions": "questions were cut to fit",
    "no_window": "questions have an answer that no window holds whole: left out of training",
    "missing": "questions have no prediction and score 0",
    "unknown": "entries match no question and are ignored",
    "unplaced": "predictions are not in their context, so they count for no sentence",
    "unchanged": "paraphrases are blank or equal their question, and are ignored",
    "other_question": "paraphrases were made from another question than their id's: ignored",
    "unpaired": "questions have no paraphrase",
    "one_sentence": "of the questions drawn have a context of one sentence: not probed",
    "several_sentences": "of the questions drawn have an answer that spans sentences: not probed",
    "unplaced_answer": "of the questions drawn have no answer in their context: not probed",
    "same_answer": "of the questions drawn share their answer with an earlier one: not probed",
    "too_long": "of the questions drawn have sentences too long for one window: not probed",
}


def printable(text: str) -> str:
    """Someone's text on one line, with what a terminal would obey written out: "\\x1b[2J"."""
    obeyed = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(obeyed, lambda found: ascii(found[0])[1:-1], re.sub(r"[\t\r\n]+", " ", text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def to_paste(name: str, *arguments: object) -> str:
    """A command to paste into a shell: "python ask.py ...", or once installed, "pghc ask ..."."""
    installed = __name__.startswith("pghc.")
    words = [*(["pghc", name] if installed else ["python", f"{name}.py"]), *map(str, arguments)]
    return printable(subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words))


def aligned(rows: list[list[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def with_spread(mean: float, spread: float | None) -> str:
    return f"{mean:.1f}" if spread is None else f"{mean:.1f} +- {spread:.1f}"


class Notes(dict[str, int]):
    """The counts for one file: each is shown once and kept for metrics.json."""

    def __init__(self, source: str | Path):
        self.source = source

    def add(self, kind: str, ids: list[str]) -> None:
        if ids:
            self[kind] = len(ids)
            named = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
            say(f"{self.source}: {len(ids)} {NOTES[kind]} ({named})")

    def add_all(self, ids_by_kind: dict[str, list[str]]) -> None:
        for kind, ids in ids_by_kind.items():
            self.add(kind, ids)
