"""Files of questions: fetch SQuAD, read it or anything shaped like it, and say what is wrong.

    [text] -> tokens -> encoder -> span scores -> loss -> answer

No method lives here. To follow the lesson, read `Question` and go on to data.py.
"""

import gzip
import hashlib
import json
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

from tqdm import tqdm

URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/"
SHA256 = {
    "train": "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
    "dev": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
}
MAX_BYTES = 2**30  # after decompression; SQuAD's training file is 30 MB
EXPECTED = 'SQuAD JSON ({"data": [...]}) or JSON lines of {id, context, question, answers}'


class Question(NamedTuple):
    id: str
    text: str
    context: str
    answers: list[str]  # every answer that counts as right
    spans: list[tuple[int, int]]  # context[start:stop], for those that the context contains


# What can befall a question or answer on its way in. None of it happens without a count.
NOTES = {
    "moved": "answers were not at answer_start, and moved to the nearest occurrence",
    "unanswerable": "questions have no answer: left out of training and scoring",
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
}


class Notes(dict[str, int]):
    """The counts for one file: each is shown once and kept for metrics.json."""

    def __init__(self, source: str | Path):
        self.source = source

    def add(self, kind: str, ids: list[str]) -> None:
        if ids:
            self[kind] = len(ids)
            named = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
            print(f"{self.source}: {len(ids)} {NOTES[kind]} ({named})", file=sys.stderr)


def download(part: str) -> Path:
    """SQuAD 1.1's "train" or "dev" file, fetched once into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pghc"
    path = cache / f"{part}-v1.1.json"
    if path.is_file() and digest(path) == SHA256[part]:
        return path
    cache.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, path.name)
            with urlopen(URL + path.name, timeout=5) as reply, partial.open("wb") as file:
                with tqdm(desc=path.name, total=reply.length, unit="B", unit_scale=True) as bar:
                    while chunk := reply.read(2**16):
                        bar.update(file.write(chunk))
            if digest(partial) != SHA256[part]:
                raise OSError("the checksum is wrong")
            return partial.replace(path)
    except (OSError, HTTPException) as error:
        advice = f"fetch {URL}{path.name} and pass it with --{part}"
        raise OSError(f"could not download SQuAD ({error}): {advice}") from None


def digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_values(path: str | Path, expected: str) -> list[Any]:
    """The JSON values in a file, gzipped or not: one document, or one on each line."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            raw = stream.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes, uncompressed")
        text = raw.decode("utf-8-sig")
        values, end, decoder, visible = [], 0, json.JSONDecoder(), re.compile(r"\S")
        while found := visible.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            values.append(value)
        return values
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problem = f"is a damaged gzip file ({error})"
    except UnicodeDecodeError as error:
        problem = f"is not UTF-8 text (byte {error.start})"
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except RecursionError:
        problem = "is nested too deeply"
    raise ValueError(f"{path} {problem}; expected {expected}")


def field(record: Any, key: str, where: str, *types: type) -> Any:
    """record[key], or an error that says where in which file to look."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{where} has no {key!r}")
    value = record[key]
    if type(value) not in types:
        wanted = " or ".join(t.__name__ for t in types)
        raise ValueError(f"{where}: {key!r} should be {wanted}, not {value!r:.40}")
    if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{where}: {key!r} holds half of a surrogate pair, which is not text")
    return value


def records(path: str | Path) -> Iterator[tuple[Any, Any, str]]:
    """Each question's record, the record that has its context, and its place in the file."""
    values = read_values(path, EXPECTED)
    if len(values) == 1 and isinstance(values[0], list):  # flat records, saved as one array
        values = values[0]
    for n, value in enumerate(values, 1):
        if isinstance(value, dict) and "data" in value:
            for a, article in enumerate(field(value, "data", str(path), list), 1):
                place = f"{path}: article {a}"
                for p, paragraph in enumerate(field(article, "paragraphs", place, list), 1):
                    for qa in field(paragraph, "qas", f"{place}, paragraph {p}", list):
                        yield qa, paragraph, f"{place}, paragraph {p}: a question"
        elif isinstance(value, dict) and value.keys() & {"question", "answers"}:
            yield value, value, f"{path}: record {n}"
        else:
            raise ValueError(f"{path}: record {n} is not a question; expected {EXPECTED}")


def read_answers(qa: dict, where: str) -> list[tuple[str, int]]:
    """(text, start) pairs, from a list of objects or from Hugging Face's object of lists."""
    if "is_impossible" in qa and field(qa, "is_impossible", where, bool):
        return []
    answers = field(qa, "answers", where, list, dict)
    where += ": an answer"
    if isinstance(answers, dict):
        texts, starts = (field(answers, key, where, list) for key in ("text", "answer_start"))
        if len(texts) != len(starts):
            raise ValueError(f"{where} lacks its 'text' or its 'answer_start'")
        answers = [{"text": t, "answer_start": s} for t, s in zip(texts, starts, strict=True)]
    pairs = [(field(a, "text", where, str), field(a, "answer_start", where, int)) for a in answers]
    # A selection often takes a space with it, which belongs to no token and no sentence.
    return [(t.strip(), start + len(t) - len(t.lstrip())) for t, start in pairs if t.strip()]


def nearest(context: str, text: str, start: int) -> int | None:
    """Where `text` occurs closest to `start`, if it occurs at all."""
    start = min(max(start, 0), len(context))
    found = [context.find(text, start), context.rfind(text, 0, start + len(text))]
    return min((at for at in found if at >= 0), key=lambda at: abs(at - start), default=None)


def read_questions(path: str | Path) -> tuple[list[Question], Notes]:
    """Every question that has an answer, with its answers located in the context."""
    questions, seen, moved, unanswerable = [], set(), [], []
    contexts: dict[str, str] = {}  # flat files repeat a context for each question: keep one copy
    for qa, paragraph, place in records(path):
        id = str(field(qa, "id", place, str, int))
        if id in seen:
            raise ValueError(f"{path}: the id {id!r} is used twice")
        seen.add(id)
        where = f"{path}: question {id!r}"
        text, context = field(qa, "question", where, str), field(paragraph, "context", where, str)
        context = contexts.setdefault(context, context)
        answers, spans = read_answers(qa, where), []
        for answer, start in answers:
            if (at := nearest(context, answer, start)) is not None:
                spans.append((at, at + len(answer)))
                moved += [id] * (at != start)
        if answers:
            questions.append(Question(id, text, context, [a for a, _ in answers], spans))
        else:
            unanswerable.append(id)
    if not questions:
        raise ValueError(f"{path} has no question with an answer; expected {EXPECTED}")
    notes = Notes(path)
    notes.add("moved", moved)
    notes.add("unanswerable", unanswerable)
    notes.add("not_in_context", [q.id for q in questions if not q.spans])
    notes.add("partly_in_context", [q.id for q in questions if 0 < len(q.spans) < len(q.answers)])
    return questions, notes


def read_predictions(path: str | Path) -> dict[str, str]:
    expected = 'one JSON object of {"question id": "answer"}'
    values = read_values(path, expected)
    if len(values) != 1 or not isinstance(values[0], dict):
        raise ValueError(f"{path} is not a predictions file; expected {expected}")
    return {id: field(values[0], id, f"{path} (expected {expected})", str) for id in values[0]}
