"""Files of questions, in SQuAD's form or one like it; and of their predictions and paraphrases."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import Question
from plumbing.notes import Notes
from plumbing.reading import field, read_values
from plumbing.writing import write_json
from sentences import is_unmarked

EXPECTED = 'SQuAD JSON ({"data": [...]}) or JSON lines of {id, context, question, answers}'
PARAPHRASES = "JSON lines of {id, question, paraphrase}"


def records(value: Any, place: str, kind: str = "record") -> Iterator[tuple[Any, Any, str]]:
    """Each question's record, the record that has its context, and its place in the file.

    SQuAD nests questions in paragraphs in articles. Other files leave out any of those levels,
    or give one object where there could be a list.
    """
    for n, item in enumerate(value if isinstance(value, list) else [value], 1):
        here = f"{place} {kind} {n}"
        keys = item.keys() if isinstance(item, dict) else set()
        if "qas" in keys:
            qas = field(item, "qas", here, list, dict)
            for qa in qas if isinstance(qas, list) else [qas]:
                yield qa, item, f"{here}: a question"
        elif keys & {"question", "answers"}:
            yield item, item, here
        elif "data" in keys:
            yield from records(item["data"], place, "article")
        elif "paragraphs" in keys or kind == "article":
            yield from records(field(item, "paragraphs", here, list, dict), f"{here},", "paragraph")
        elif "header" not in keys:  # MRQA's first line
            raise ValueError(f"{here} is not a question; expected {EXPECTED}")


def offset(answer: Any, where: str) -> int:
    start = field(answer, "answer_start", where, int, str, float)
    if not re.fullmatch(r"\s*-?\d+(\.0)?\s*", str(start)):
        raise ValueError(f"{where}: 'answer_start' should be a whole number, not {start!r:.40}")
    return int(str(start).partition(".")[0])


def read_mrqa(qa: dict, context: str, where: str) -> list[tuple[str, int]]:
    """Its spans include their end, and may differ from their text in case and punctuation."""

    def letters(text: str) -> str:
        return re.sub(r"\W", "", text).casefold()

    pairs = []
    for answer in field(qa, "detected_answers", where, list):
        for span in field(answer, "char_spans", where, list)[:1]:
            if not isinstance(span, list) or [type(end) for end in span] != [int, int]:
                raise ValueError(f"{where}: 'char_spans' should hold [first, last] pairs")
            text, there = field(answer, "text", where, str), context[span[0] : span[1] + 1]
            pairs.append((there if letters(there) == letters(text) else text, span[0]))
    return pairs


def read_answers(qa: dict, context: str, where: str) -> tuple[list[str], list[tuple[str, int]]]:
    """The texts that count as right, and (text, start) for those that are given a place."""
    if qa.get("is_impossible") is not None and field(qa, "is_impossible", where, bool):
        return [], []
    answers = field(qa, "answers", where, list, dict)
    where += ": an answer"
    if "detected_answers" in qa:
        texts = [field({"text": text}, "text", where, str) for text in answers]
        pairs = read_mrqa(qa, context, where)
    else:
        if isinstance(answers, dict) and isinstance(answers.get("text"), str):
            answers = [answers]
        elif isinstance(answers, dict):  # Hugging Face's object of lists
            texts, starts = (field(answers, key, where, list) for key in ("text", "answer_start"))
            if len(texts) != len(starts):
                raise ValueError(f"{where} lacks its 'text' or its 'answer_start'")
            answers = [{"text": t, "answer_start": s} for t, s in zip(texts, starts, strict=True)]
        pairs = [(field(a, "text", where, str), offset(a, where)) for a in answers]
        texts = [text for text, _ in pairs]
    return [text.strip() for text in texts if text.strip()], [p for p in pairs if p[0].strip()]


def in_characters(context: str, start: int, unit: str) -> int:
    """Tools written in Go or Rust count bytes, and those in JavaScript or Java UTF-16 units."""
    if unit == "characters" or context.isascii():
        return start
    encoding, size = ("utf-8", 1) if unit == "utf-8" else ("utf-16-le", 2)
    return len(context.encode(encoding)[: size * start].decode(encoding, "ignore"))


def offset_unit(placed: list[tuple[str, str, int]]) -> str:
    """What a file's offsets count: whatever puts most of its (context, text, start) in place."""

    def hits(unit: str) -> int:
        return sum(c.startswith(text, in_characters(c, start, unit)) for c, text, start in placed)

    if hits("characters") == len(placed):
        return "characters"
    return max(["characters", "utf-8", "utf-16"], key=hits)


def nearest(context: str, text: str, start: int) -> int | None:
    """Where `text` occurs closest to `start`, if it occurs at all."""
    context, text = (t.replace("\xa0", " ") for t in (context, text))  # a no-break space is a space
    start = min(max(start, 0), len(context))
    found = [context.find(text, start), context.rfind(text, 0, start + len(text))]
    return min((at for at in found if at >= 0), key=lambda at: abs(at - start), default=None)


def read_records(path: str | Path, notes: Notes) -> list[tuple[Question, list[tuple[str, int]]]]:
    """Each distinct question, still without spans, and where the file says that its answers are."""
    values = read_values(path, EXPECTED)
    if len(values) == 1 and isinstance(values[0], list):  # records saved as one array
        values = values[0]
    found: dict[str, tuple[Question, list[tuple[str, int]]]] = {}
    contexts: dict[str, str] = {}  # flat files repeat a context for each question: keep one copy
    repeated = []
    for n, (qa, paragraph, place) in enumerate(records(values, f"{path}:"), 1):
        key = next((key for key in ("id", "qid") if isinstance(qa, dict) and key in qa), None)
        id = str(field(qa, key, place, str, int) if key else n)
        where = f"{path}: question {id!r}"
        text, context = field(qa, "question", where, str), field(paragraph, "context", where, str)
        context = contexts.setdefault(context, context)
        answers, pairs = read_answers(qa, context, where)
        record = Question(id, text, context, answers, []), pairs
        if id in found:
            if found[id] != record:
                raise ValueError(f"{path}: the id {id!r} is used twice, for different questions")
            repeated.append(id)
        found[id] = record
    notes.add("repeated", repeated)
    return list(found.values())


def read_questions(path: str | Path) -> tuple[list[Question], Notes]:
    """Every question, with its answers located in the context."""
    notes = Notes(path)
    found = read_records(path, notes)
    unit = offset_unit([(q.context, *pair) for q, pairs in found for pair in pairs])
    moved, partly = [], []
    for q, pairs in found:
        for text, start in pairs:
            # A selection often takes a space with it, which belongs to no token and no sentence.
            start = in_characters(q.context, start, unit) + len(text) - len(text.lstrip())
            if (at := nearest(q.context, text.strip(), start)) is not None:
                q.spans.append((at, at + len(text.strip())))
                moved += [q.id] * (at != start)
        partly += [q.id] * (0 < len(q.spans) < len(pairs))
    questions = [q for q, _ in found]
    if not any(q.answers for q in questions):
        raise ValueError(f"{path} has no question with an answer; expected {EXPECTED}")
    if unit != "characters":
        notes.add(unit, [q.id for q in questions if not q.context.isascii()])
    notes.add("moved", moved)
    notes.add("unanswerable", [q.id for q, _ in found if not q.answers])
    notes.add("not_in_context", [q.id for q in questions if q.answers and not q.spans])
    notes.add("partly_in_context", partly)
    unmarked = set(filter(is_unmarked, {q.context for q in questions if q.spans}))
    notes.add("no_sentences", [q.id for q in questions if q.context in unmarked])
    return questions, notes


def write_questions(path: Path, questions: list[Question]) -> None:
    paragraphs: dict[str, list] = {}
    for q in questions:
        starts = [start for start, _ in q.spans] + [0] * len(q.answers)
        answers = {"text": q.answers, "answer_start": starts[: len(q.answers)]}
        paragraphs.setdefault(q.context, []).append(dict(id=q.id, question=q.text, answers=answers))
    data = [{"context": context, "qas": qas} for context, qas in paragraphs.items()]
    write_json(path, {"held_out_by": "pghc", "data": data})


def read_predictions(path: str | Path) -> dict[str, str]:
    expected = 'one JSON object of {"question id": "answer"}'

    def once(pairs: list[tuple[str, Any]]) -> dict:
        for id, count in Counter(id for id, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{path} has {count} predictions for the id {id!r}")
        return dict(pairs)

    values = read_values(path, expected, once)
    if len(values) != 1 or not isinstance(values[0], dict):
        raise ValueError(f"{path} is not a predictions file; expected {expected}")
    return {id: field(values[0], id, f"{path} (expected {expected})", str) for id in values[0]}


def same(one: str, other: str) -> bool:
    return one.lower().split() == other.lower().split()


def read_paraphrases(path: str, questions: list[Question]) -> tuple[dict[str, str], Notes]:
    """id -> paraphrase, for those of `questions` that the file really rewords."""
    rows, notes = {}, Notes(path)
    for n, row in enumerate(read_values(path, PARAPHRASES), 1):
        where = f"{path} (expected {PARAPHRASES}): record {n}"
        if (id := str(field(row, "id", where, str, int))) in rows:
            raise ValueError(f"{path}: the id {id!r} is used twice")
        rows[id] = field(row, "question", where, str), field(row, "paraphrase", where, str)
    listed = [q for q in questions if q.id in rows]
    matched = [q for q in listed if same(q.text, rows[q.id][0])]
    if not matched:
        raise ValueError(f"{path} matches none of the questions in use, by id and text")
    found = {q.id: p for q in matched if (p := rows[q.id][1]).strip() and not same(p, q.text)}
    notes.add("unpaired", [q.id for q in questions if q.id not in rows])
    notes.add("other_question", [q.id for q in listed if not same(q.text, rows[q.id][0])])
    notes.add("unchanged", [q.id for q in matched if q.id not in found])
    return found, notes


def read_reworded(path: str, questions: list[Question]) -> tuple[dict[int, Question], Notes]:
    """The place of each of `questions` that the file rewords -> that rewording."""
    first = read_values(path, f"{EXPECTED}, or {PARAPHRASES}")[:1]
    if first and isinstance(first[0], dict) and "paraphrase" in first[0]:
        found, notes = read_paraphrases(path, questions)
        others = [q._replace(text=found[q.id]) for q in questions if q.id in found]
    else:
        others, notes = read_questions(path)
    with_id = {other.id: other for other in others}
    by_id = {i: with_id[q.id] for i, q in enumerate(questions) if q.id in with_id}
    by_order = dict(enumerate(others)) if len(others) == len(questions) else {}
    # Ids can be shared by chance, and order lost. So either is trusted only if all of its pairs
    # have one context and share an answer.
    for pairs in by_id, by_order:
        both = [(questions[i], other) for i, other in pairs.items()]
        shared = all({*a.answers} & {*b.answers} or a.answers == b.answers for a, b in both)
        if both and shared and all(a.context == b.context for a, b in both):
            if not notes.keys() & {"unpaired", "other_question", "unchanged"}:
                notes.add("unpaired", [q.id for i, q in enumerate(questions) if i not in pairs])
            notes.add("unknown", sorted(with_id.keys() - {other.id for _, other in both}))
            return pairs, notes
    raise ValueError(f"{path} does not reword --dev: give its questions the same ids, or order")
