"""Ask a reader about your own text, and see which sentences it looks at.

    python ask.py runs/my-run "Who built it?" "The mill is old. Ada Voss built it."
    python ask.py runs/my-run "Who built it?" --file mill.txt
    python ask.py runs/my-run --questions new.jsonl > answers.jsonl

Or from Python, with the call that the question-answering pipeline of transformers had:

    reader = load("deepset/roberta-base-squad2")
    reader(question="Who built it?", context="The mill is old. Ada Voss built it.")
"""

# What this file teaches: to mark a reader, its best span is enough. To use one, you also want to
# know how sure it is, and what else it thought of. Both can be read off the two distributions
# that evaluate.predict leaves behind.
#
# Shapes:  N a context's tokens    A the longest answer

import json
from collections.abc import Iterator
from dataclasses import MISSING, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Encoding
from tqdm import tqdm

import evaluate
from data import Encoder, Passage, Question
from evaluate import Answer
from plumbing import command, devices, downloads, models
from plumbing.command import flag
from plumbing.notes import Notes, printable
from plumbing.questions import read_questions
from plumbing.reading import decode, field, read_json
from scorer import mostly_unspaced
from sentences import is_unmarked, sentence_starts

THEIR_WINDOW = 384  # tokens. Most readers were trained on no more, and are worse beyond them.
OVERLAP = 128  # tokens that one window shares with the next
AT_ONCE = 200_000  # characters of context, over the questions that are read together

# ---- From two distributions to a list of answers ----


class Asking(Encoder):
    """An Encoder for answering, which need not cut text just as training did."""

    recent: dict[str, Passage] = {}

    def passages(self, contexts: list[str], movable: bool = False) -> dict[str, Passage]:
        """A long document is asked about again and again, and need be tokenized only once."""
        passages = self.recent
        if not passages.keys() >= set(contexts):
            passages = self.recent = super().passages(contexts)
        return passages

    def stride(self, room: int) -> int:
        """Training shows each token four times. An answer only has to be whole in one window."""
        return max(room - max(OVERLAP, self.max_answer), super().stride(room))

    def offsets(self, text: str, encoding: Encoding) -> np.ndarray:
        """Each token stands for its whole word, so that no answer stops inside one."""
        offsets = super().offsets(text, encoding)  # (N, 2)
        if mostly_unspaced(text):  # some tokenizers take all that lies between spaces for a word
            return offsets
        words = np.array(encoding.word_ids)  # (N,): 0 1 1 2 ..., for "it creak ##s ."
        first, last = words.searchsorted(words), words.searchsorted(words, side="right") - 1
        return np.stack([offsets[first, 0], offsets[last, 1]], axis=1)


def ranked(context: str, answer: Answer, top_k: int, A: int, abstain: bool) -> list[dict[str, Any]]:
    """The likeliest distinct answers, best first. A score is P(start) * P(end)."""
    nothing = {"answer": "", "score": 0.0, "start": 0, "end": 0}
    if answer.log_p.numel() == 0:
        return [nothing]
    # Let "no answer" into the softmax, as column 0. A reader in doubt then scores all spans low.
    log_p = F.log_softmax(torch.cat([answer.none[:, None], answer.log_p], dim=1), dim=1)
    spans = evaluate.span_scores(log_p[None, :, 1:], A).flatten()  # (N * A,)
    spans, order = spans.topk(min(int(spans.isfinite().sum()), 50 * top_k))

    # Spans that say the same are one answer, and their chances add up. Such are two pieces of one
    # word, and one name in two places. A few more than were asked for are therefore looked at.
    found: dict[str, dict[str, Any]] = {}
    for seen, (score, at) in enumerate(zip(spans.exp().tolist(), order.tolist(), strict=True)):
        if seen >= 2 * top_k + 10 and len(found) >= top_k:
            break
        first, more = divmod(at, A)
        text, start = evaluate.cut(context, answer.example.passage, first, first + more)
        new = {"answer": text, "score": 0.0, "start": start, "end": start + len(text)}
        found.setdefault(text.lower(), new)["score"] += score
    answers = list(found.values())
    if abstain:
        answers.append(nothing | {"score": log_p[:, 0].sum().exp().item()})
    return sorted(answers, key=lambda one: -one["score"])[:top_k]


# ---- A reader to call ----


def together(questions: list[Question]) -> Iterator[list[Question]]:
    """Some questions at a time, so that memory does not grow with those already answered."""
    group: list[Question] = []
    size = 0
    for q in questions:
        group.append(q)
        size += len(q.context) + len(q.text)
        if size > AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


@dataclass
class Asker:
    """What `load` returns. docs/ask.md says where its answers differ from the old pipeline's."""

    reader: torch.nn.Module
    encoder: Encoder
    precision: str

    def read(self, questions: list[Question]) -> Iterator[tuple[Question, Answer]]:
        # A CPU is fastest on what fits in its cache, and a GPU on as much as it can get.
        rows = 8 if next(self.reader.parameters()).is_cpu else 32
        for group in together(questions):
            answers = evaluate.predict(
                self.reader, self.encoder, group, self.precision, rows, progress=False
            )
            yield from zip(group, answers, strict=True)

    def __call__(
        self,
        question: Any,
        context: Any = None,
        *,
        top_k: int = 1,
        max_answer_len: int | None = None,  # in tokens; by default the reader's own limit
        handle_impossible_answer: bool | None = None,  # by default, if it was trained to
    ) -> Any:
        """One question gives one result, and a list gives a list.

        A result is {"answer", "score", "start", "end"}; or with top_k above 1, a list of those.
        """
        longest = self.encoder.max_answer if max_answer_len is None else max_answer_len
        if top_k < 1 or longest < 1:
            raise ValueError("top_k and max_answer_len must be at least 1")
        abstain = handle_impossible_answer
        if abstain is None:
            abstain = self.encoder.abstains
        results = []
        for q, answer in self.read(as_questions(question, context)):
            found = ranked(q.context, answer, top_k, longest, abstain)
            results.append(found if top_k > 1 else found[0])
        return results if isinstance(question, list) else results[0]


def as_questions(question: Any, context: Any) -> list[Question]:
    """Texts, lists of texts, or with no context, dicts that have both."""
    pairs = question if isinstance(question, list) else [question]
    if context is not None:
        contexts = context if isinstance(context, list) else [context] * len(pairs)
        if len(contexts) != len(pairs):
            raise ValueError(f"there are {len(pairs)} questions, but {len(contexts)} contexts")
        pairs = [{"question": q, "context": c} for q, c in zip(pairs, contexts, strict=True)]
    questions = []
    for n, pair in enumerate(pairs, 1):
        text, passage = (field(pair, key, f"question {n}", str) for key in ("question", "context"))
        questions.append(Question(str(n), text, passage, [], []))
    return questions


def open_reader(name: str, device: torch.device, precision: str) -> Asker:
    reader, encoder = models.load_trained(name, device, precision)
    if "pghc" not in read_json(downloads.locate(name) / "config.json"):  # it is no run of ours
        encoder.max_length = min(encoder.max_length, THEIR_WINDOW)
    return Asker(reader, Asking(**vars(encoder)), precision)


def load(name: str | Path, device: str | None = None, fp32: bool = False) -> Asker:
    """A run folder, or any extractive reader's folder or hub name."""
    where = devices.pick_device(device)
    precision = "fp32" if fp32 else devices.best_precision(where)
    # A model is built from random weights first. That must not use up the caller's random numbers.
    with downloads.quietly(), torch.random.fork_rng(devices=[]):
        return open_reader(str(name), where, precision)


# ---- The command ----


@dataclass
class Settings:
    run: str = flag(MISSING, "a run folder, or any extractive reader's folder or hub name")
    question: str | None = flag(MISSING, "what to ask", nargs="?")
    text: str | None = flag(MISSING, "the text that holds the answer", nargs="?")
    file: str | None = flag(None, "instead of the text: a file that has it")
    device: str | None = flag(None, command.DEVICE_HELP)
    questions: str | None = flag(None, "instead of both: a question file; prints JSON lines")


def answer_file(asker: Asker, questions: list[Question], notes: Notes) -> None:
    abstain = asker.encoder.abstains or evaluate.may_abstain(asker.encoder, questions)
    cut = []
    for q, answer in tqdm(asker.read(questions), "asking", len(questions), mininterval=1):
        (best,) = ranked(q.context, answer, 1, asker.encoder.max_answer, abstain)
        print(json.dumps({"id": q.id} | best), flush=True)
        cut += asker.encoder.too_long([answer.example])["cut_questions"]
    notes.add("cut_questions", cut)


def show_sentences(asker: Asker, q: Question) -> None:
    """A biased model keeps its probability on the first sentence, whatever is asked."""
    encoder = asker.encoder
    ((_, answer),) = asker.read([q])
    Notes("ask").add_all(encoder.too_long([answer.example]))
    (best,) = ranked(q.context, answer, 1, encoder.max_answer, encoder.abstains)
    print(printable(best["answer"]) or "(no answer)")
    if is_unmarked(q.context):
        print("\nThis text has no sentence marks, so there is no telling which sentence it is in.")
        return
    print("\nwhere the answer starts:")
    bounds = answer.example.passage.bounds
    sentences = pairwise([*sentence_starts(q.context), len(q.context)])
    for n, (start, stop) in enumerate(sentences):
        p = float(answer.log_p[0, bounds[n] : bounds[n + 1]].exp().sum())
        shown = printable(q.context[start:stop].strip())
        shown = shown if len(shown) <= 64 else shown[:61] + "..."
        print(f"{n + 1:>3} {p:>6.1%} {'#' * round(20 * p):<20} {shown}")


def main(s: Settings) -> None:
    given = [x for x in (s.text, s.file, s.questions) if x is not None]
    if len(given) != 1 or (s.question is None) == (s.questions is None):
        raise ValueError("give a question with either its text or --file; or else --questions")
    if s.questions:
        questions, notes = read_questions(s.questions, need_answers=False)
    else:
        text = decode(Path(s.file).read_bytes(), s.file) if s.file else str(s.text)
        if not text.strip():
            raise ValueError("the text is empty")
        questions = as_questions(s.question, text)
    device, precision = devices.prepare(s.device, None)
    asker = open_reader(s.run, device, precision)
    if s.questions:
        answer_file(asker, questions, notes)
    else:
        show_sentences(asker, questions[0])


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
