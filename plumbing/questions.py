"""Files of questions, in SQuAD's form or one like it; and of their predictions and paraphrases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import Question
from plumbing.notes import Notes
from plumbing.reading import field, letters, read_values, renamed
from plumbing.writing import write_json
from sentences import is_unmarked

EXPECTED = "SQuAD JSON, or rows of id, context, question, and answers or answer_text, answer_start"
PARAPHRASES = "JSON lines of {id, question, paraphrase}"
# QuAC and SubjQA end each context with a word that stands for "no answer", such as CANNOTANSWER.
MARKER = re.compile(r"\s*\b([A-Z_]+ANSWER|ANSWER[A-Z_]{5,})\s*$")


def records(value: Any, place: str) -> Iterator[tuple[dict, str]]:
    """Each question's record, with its context, and its place in the file.

    SQuAD nests questions in paragraphs in articles. Other files leave out any of those levels,
    or give one object where there could be a list.
    """
    for n, item in enumerate(map(renamed, value if isinstance(value, list) else [value]), 1):
        here = f"{place} {n}"
        if isinstance(item.get("question"), dict | list):
            advice = 'save it with to_json(orient="records")'
            raise ValueError(f"{here} has whole columns, as pandas' default JSON does: {advice}")
        levels = ["qas"] if "question" in item else ["qas", "paragraphs", "data"]
        if inner := next((key for key in levels if key in item), None):
            shared = {key: item[key] for key in item.keys() & {"context"}}
            for record, where in records(field(item, inner, here, list, dict), f"{here}, {inner}"):
                yield shared | record, where
        elif "question" in item:
            yield item, here
        elif "header" not in item:  # MRQA's first line
            raise ValueError(f"{here} is not a question; expected {EXPECTED}")


def as_rows(value: list | dict, where: str) -> list[dict]:
    """A list of objects, from that, from one object, or from Hugging Face's object of lists."""
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            raise ValueError(f"{where} lacks its 'text' or its 'answer_start'")
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [renamed(row) for row in (value if isinstance(value, list) else [value])]


def offset(answer: dict, where: str) -> int:
    start = field(answer, "answer_start", where, int, str, float)
    if not re.fullmatch(r"\s*-?\d+(\.0)?\s*", str(start)):
        raise ValueError(f"{where}: 'answer_start' should be a whole number, not {start!r:.40}")
    return int(str(start).partition(".")[0])


def read_answers(qa: dict, context: str, where: str) -> tuple[list[str], list[tuple[str, int]]]:
    """The texts that count as right, and (text, start) for those that are given a place."""
    if str(qa.get("is_impossible")).strip().lower() in ("true", "1"):
        return [], []
    if "answers" not in qa and "text" in qa:  # flat columns
        qa = qa | {"answers": {key: qa[key] for key in ("text", "answer_start") if key in qa}}
    answers, texts = field(qa, "answers", where, list, dict), None
    where += ": an answer"
    if "detected_answers" in qa:  # MRQA. A span includes its end, and may differ in punctuation.
        texts = [field({"text": text}, "text", where, str) for text in answers]
        answers = as_rows(field(qa, "detected_answers", where, list, dict), where)
        for answer in answers:
            spans = field(answer, "char_spans", where, list, dict)
            try:  # the hub stores {"start": [...], "end": [...]}
                first, last = (spans["start"][0], spans["end"][0]) if "end" in spans else spans[0]
                there = context[first : last + 1]
            except (TypeError, ValueError, LookupError):
                raise ValueError(f"{where}: 'char_spans' should hold [first, last] pairs") from None
            alike = letters(there) == letters(field(answer, "text", where, str))
            answer |= {"answer_start": first, "text": there if alike else answer["text"]}
    rows = [row for row in as_rows(answers, where) if row.get("text", 0) not in ("", None)]
    pairs = [(str(field(row, "text", where, str, int)), offset(row, where)) for row in rows]
    pairs = [(text, start) for text, start in pairs if text.strip() and not MARKER.match(text)]
    return [text.strip() for text in texts or [text for text, _ in pairs]], pairs


def in_characters(context: str, start: int, unit: str) -> int:
    """Tools written in Go or Rust count bytes, and those in JavaScript or Java UTF-16 units."""
    if unit == "characters" or context.isascii():
        return start
    encoding, size = ("utf-8", 1) if unit == "utf-8" else ("utf-16-le", 2)
    return len(context.encode(encoding)[: size * start].decode(encoding, "ignore"))


def offset_unit(placed: list[tuple[str, str, int]]) -> str:
    """What a file's offsets count: whatever puts most of its (context, text, start) in place."""
    hits: Counter[str] = Counter()
    for unit in "characters", "utf-8", "utf-16":
        hits[unit] = sum(c.startswith(text, in_characters(c, at, unit)) for c, text, at in placed)
        if hits[unit] == len(placed):
            break
    return hits.most_common(1)[0][0]


def nearest(context: str, text: str, start: int) -> tuple[int, int] | None:
    """Where `text` is closest to `start`, whatever its case and spaces. Whole words go first."""
    if start >= 0 and context.startswith(text, start):
        return start, start + len(text)

    def rank(span: tuple[int, int]) -> tuple:
        edges = [context[max(at - 1, 0) : at + 1] for at in span]
        inside = any(sum(c.lower() != c.upper() or c.isdigit() for c in e) == 2 for e in edges)
        found = context[span[0] : span[1]]
        return span[0] != start, inside, text not in (found, found.lower()), abs(span[0] - start)

    loosely = r"\s*".join(map(re.escape, "".join(text.split())))
    spans = [found.span(1) for found in re.finditer(f"(?=({loosely}))", context, re.IGNORECASE)]
    return min(spans, key=rank, default=None)


def read_questions(path: str | Path, need_answers: bool = True) -> tuple[list[Question], Notes]:
    """Every question, with its answers located in the context."""
    questions: dict[str, Question] = {}
    given: dict[str, list[tuple[str, int]]] = {}  # where the file says that the answers are
    contexts: dict[str, str] = {}  # flat files repeat a context for each question: keep one copy
    ids: dict[str, list[str]] = defaultdict(list)  # for the notes
    for n, (qa, place) in enumerate(records(read_values(path, EXPECTED), f"{path}: record"), 1):
        id = str(field(qa, "id", place, str, int) if "id" in qa else n)
        ids["no_id"] += [id] * ("id" not in qa)
        where = f"{path}: question {id!r}"
        text, context = field(qa, "question", where, str), field(qa, "context", where, str)
        if not (text + context).strip():  # a spreadsheet's row of totals, say
            continue
        context = contexts.setdefault(context, context[:-40] + MARKER.sub("", context[-40:]))
        is_new = not need_answers and not (qa.get("answers") or "answer_start" in qa)
        answers, pairs = ([], []) if is_new else read_answers(qa, context, where)
        q = questions.setdefault(id, Question(id, text, context, [], []))
        if (q.text, q.context) != (text, context):
            raise ValueError(f"{path}: the id {id!r} is used twice, for different questions")
        if id in given and set(pairs) <= set(given[id]):
            ids["repeated"].append(id)
        else:  # several rows of one question are its several answers
            q.answers.extend(answers)
            given.setdefault(id, []).extend(pairs)
    if not any(q.answers or not need_answers for q in questions.values()):
        raise ValueError(f"{path} has no question with an answer; expected {EXPECTED}")

    unit = offset_unit([(q.context, *pair) for q in questions.values() for pair in given[q.id]])
    unmarked = set(filter(is_unmarked, contexts.values()))
    for q in questions.values():
        for text, start in given[q.id]:
            # A selection often takes a space with it, which belongs to no token and no sentence.
            start = in_characters(q.context, start, unit) + len(text) - len(text.lstrip())
            if span := nearest(q.context, text.strip(), start):
                q.spans.append(span)
                ids["moved"] += [q.id] * (span[0] != start)
                if (there := q.context[span[0] : span[1]]).lower() != text.strip().lower():
                    q.answers.append(there)  # the context's own spacing is right too
        ids[unit] += [q.id] * (unit != "characters" and not q.context.isascii())
        ids["unanswerable"] += [q.id] * (need_answers and not q.answers)
        ids["not_in_context"] += [q.id] * bool(q.answers and not q.spans)
        ids["partly_in_context"] += [q.id] * (0 < len(q.spans) < len(given[q.id]))
        ids["no_sentences"] += [q.id] * bool(q.spans and q.context in unmarked)
    notes = Notes(path)
    notes.add_all(ids)
    return list(questions.values()), notes


def write_questions(path: Path, questions: list[Question]) -> None:
    paragraphs: dict[str, list] = {}
    for q in questions:
        starts = [start for start, _ in q.spans] + [0] * len(q.answers)
        answers = {"text": q.answers, "answer_start": starts[: len(q.answers)]}
        paragraphs.setdefault(q.context, []).append(dict(id=q.id, question=q.text, answers=answers))
    data = [{"context": context, "qas": qas} for context, qas in paragraphs.items()]
    write_json(path, {"held_out_by": "pghc", "data": data})


def read_predictions(path: str | Path) -> dict[str, str]:
    """From {id: answer}, run_qa.py's {id: [{"text": ...}, ...]}, or rows of an id and a text."""
    expected = '{"question id": "answer"}, or rows of id and answer'

    def once(pairs: list[tuple[str, Any]]) -> dict:
        for id, count in Counter(id for id, _ in pairs).items():
            if count > 1:
                raise ValueError(f"{path} has {count} predictions for the id {id!r}")
        return dict(pairs)

    values, where = read_values(path, expected, once), f"{path} (expected {expected})"
    if len(values) == 1 and isinstance(values[0], dict) and "id" not in renamed(values[0]):
        best = {
            id: v[0] if isinstance(v, list) and v else {"text": v} for id, v in values[0].items()
        }
    else:
        best = once([(str(field(row, "id", where, str, int)), row) for row in map(renamed, values)])
    return {
        id: MARKER.sub("", field(row, "text", f"{where}: {id!r}", str)) for id, row in best.items()
    }


def same(one: str, other: str) -> bool:
    return one.lower().split() == other.lower().split()


def read_paraphrases(path: str, questions: list[Question]) -> tuple[dict[str, str], Notes]:
    """id -> paraphrase, for those of `questions` that the file really rewords."""
    rows, notes = {}, Notes(path)
    for n, row in enumerate(map(renamed, read_values(path, PARAPHRASES)), 1):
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
