"""Score a model or a file of answers, and show which sentences it fails on.

text -> tokens -> encoder -> span scores -> loss -> [answer]

python evaluate.py --run runs/my-run
python evaluate.py --predictions answers.json
"""

# What this file teaches: how two rows of scores become an answer, and why one average of its marks
# (scorer.py) is not enough. A model that cheats looks merely weak until those marks are split by
# the sentence that holds the answer.
#
# Shapes:  B rows in a batch    L the longest row    N a context's tokens    A the longest answer

import json
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from bert import Layout
from data import BUCKETS, MAX_ANSWER, Encoder, Example, Passage, Question, buckets
from pghc import NEVER
from plumbing import command, devices, downloads
from plumbing.command import flag
from plumbing.models import load_trained
from plumbing.notes import Notes
from plumbing.questions import nearest, read_predictions, read_questions
from scorer import em_and_f1

# ---- From logits to an answer ----


class Answer(NamedTuple):
    """The table needs the first two. ask.py and paraphrase.py also look at how sure it was."""

    text: str
    start: int | None  # its first character in the context; None for an empty context
    log_p: Tensor  # (2, N): the start and end distributions over the context's tokens
    confidence: float  # the mean probability of the chosen start and end
    example: Example  # what was asked, in tokens


def best_spans(
    logits: Tensor, context: Tensor, A: int = MAX_ANSWER
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's best score, first token and last token, among spans that lie in the context.

    The best start and the best end may be far apart or in the wrong order, so score them in
    pairs. Adding two logits multiplies their probabilities.

        tokens    Ada  Voss  built  it      The best start, 5, comes after the best end, 4.
        start      3    0     5     0       The best pair is "Ada Voss", with 3 + 4.
        end        1    4     0     1

    `logits` is (B, 2, L), and `context` (B, L) is True on the context's tokens.
    """
    # The question is no place for an answer. Nor is [CLS], though training may have pointed there.
    start, end = logits.masked_fill(~context[:, None], -torch.inf).unbind(dim=1)  # (B, L) each
    # Beside each token, put the end logits of the A tokens from there on.
    ends = F.pad(end, (0, A - 1), value=-torch.inf).unfold(1, A, 1)  # (B, L, A)
    spans = start[..., None] + ends  # (B, L, A): [b, i, n] is the span from i to i + n
    score, at = spans.flatten(1).max(dim=1)  # (B,) each
    first = at // A
    return score, first, first + at % A


def cut(context: str, passage: Passage, first: int, last: int) -> tuple[str, int]:
    """Slice the answer from the original text: tokens have lost its case, accents and spacing."""
    start = int(passage.offsets[first, 0])
    stop = int(passage.offsets[last, 1])
    while start < stop - 1 and context[start].isspace():
        start += 1  # some tokenizers count a word's space as part of it
    while stop < len(context) and unicodedata.category(context[stop]) == "Mn":
        stop += 1  # an accent stored apart from its letter belongs to no token
    return context[start:stop], start


@torch.no_grad()
def predict(
    reader: torch.nn.Module,  # a Reader from pghc.py, or anything that gives logits as it does
    encoder: Encoder,
    questions: list[Question],
    precision: str = "fp32",
    batch_size: int = 24,
) -> list[Answer]:
    """The best span over all of each question's windows.

    There is no prior here and no position noise. Those were scaffolding for training, and the
    reader now stands alone.
    """
    reader.eval()  # switches dropout off
    device = next(reader.parameters()).device

    # 1. Cut the windows, each with the number i of its question.
    examples = encoder.examples(questions)
    windows = [(i, w) for i, example in enumerate(examples) for w in encoder.windows(example)]
    # Order cannot change an answer, so put rows of a length together and pad less.
    windows.sort(key=lambda iw: encoder.length(iw[1]))

    # 2. Read them. For question i, keep the best (score, first, last) so far, and the logits
    # (2, N) of its whole context, put together from its windows.
    best: dict[int, tuple[float, int, int]] = {}
    merged = [torch.full((2, len(example.passage.ids)), NEVER) for example in examples]
    for n in tqdm(range(0, len(windows), batch_size), "reading", leave=False, disable=None):
        chunk = windows[n : n + batch_size]
        batch = encoder.batch([window for _, window in chunk])
        b = devices.send(batch, device, encoder.max_length)
        with devices.autocast(device, precision):
            logits, _ = reader(b.ids, b.segments, Layout(b.mask, b.slots))  # (B, 2, L)
        found = best_spans(logits, b.context, encoder.max_answer)
        scores, firsts, lasts = (t.tolist() for t in found)
        logits = logits.cpu()
        if not logits.isfinite().all():
            raise ValueError("the model's scores are not finite: its weights are unusable")

        begins = batch.context.int().argmax(dim=1).tolist()  # each row's first context token
        for row, (i, window) in enumerate(chunk):
            shift = window.start - begins[row]  # from a place in the row to one in the passage
            span = scores[row], firsts[row] + shift, lasts[row] + shift
            # Windows compete by logits. A softmax would make each look sure of its own best.
            best[i] = max(best.get(i, span), span)
            # A token that two windows show keeps its higher logit.
            seen = merged[i][:, window.start : window.stop]
            torch.maximum(seen, logits[row, :, begins[row] : window.stop - shift], out=seen)

    # 3. Turn each question's best span back into text.
    answers = []
    for i, (q, example) in enumerate(zip(questions, examples, strict=True)):
        log_p = F.log_softmax(merged[i], dim=-1)  # (2, N)
        if i not in best:  # an empty context has no window
            answers.append(Answer("", None, log_p, 0.0, example))
            continue
        _, first, last = best[i]
        text, start = cut(q.context, example.passage, first, last)
        confidence = (log_p[0, first].exp() + log_p[1, last].exp()) / 2
        answers.append(Answer(text, start, log_p, float(confidence), example))
    return answers


# ---- From marks to the table ----


def score(questions: list[Question], texts: list[str | None], starts: list[int | None]) -> dict:
    """EM and F1 in percent, overall and by sentence. `starts` places each text in its context."""
    marks = [
        em_and_f1(text, q.answers, q.context) for q, text in zip(questions, texts, strict=True)
    ]
    # If any true answer is in sentence 1, the shortcut can reach it. So the earliest one counts.
    truth = buckets(questions, [min(q.spans)[0] if q.spans else None for q in questions])
    landed = buckets(questions, starts)

    def summary(*wanted: str | None) -> dict[str, Any]:
        """The marks of the questions answered in these buckets, and how often the model went there.

        That share is the giveaway: a reader's is close to the buckets' share of the questions.
        """
        rows = [mark for mark, bucket in zip(marks, truth, strict=True) if bucket in wanted]
        em = 100 * sum(em for em, _ in rows) / len(rows) if rows else None
        f1 = 100 * sum(f1 for _, f1 in rows) / len(rows) if rows else None
        there = sum(bucket is not None and bucket in wanted for bucket in landed)
        share = 100 * there / len(questions)
        return {"exact_match": em, "f1": f1, "count": len(rows), "predicted_share": share}

    # None is the bucket of a question whose answer has no known sentence. It counts overall.
    return summary(*BUCKETS, None) | {
        "by_sentence": {bucket: summary(bucket) for bucket in BUCKETS},
        "after_first": summary(*BUCKETS[1:]),
    }


def score_answers(questions: list[Question], answers: list[Answer]) -> dict:
    return score(questions, [a.text for a in answers], [a.start for a in answers])


def score_file(path: str, questions: list[Question]) -> tuple[dict, Notes]:
    """Any system can be checked for the bias, if it can write {"id": "answer"}."""
    given = read_predictions(path)
    known = {q.id for q in questions}
    if not known & given.keys():
        raise ValueError(f"{path} answers none of these questions: is --dev the right file?")
    # The file has no offsets. Where its text occurs twice, take the place nearer the truth.
    starts = []
    for q in questions:
        text = given.get(q.id, "").strip()
        true_start = min(q.spans)[0] if q.spans else 0
        starts.append(nearest(q.context, text, true_start) if text else None)

    notes = Notes(path)
    unplaced = [q.id for q, start in zip(questions, starts, strict=True) if start is None]
    notes.add("missing", [id for id in unplaced if id not in given])
    notes.add("unplaced", [id for id in unplaced if id in given])
    notes.add("unknown", [id for id in given if id not in known])
    return score(questions, [given.get(q.id) for q in questions], starts), notes


def table(metrics: dict) -> str:
    """A cheat shows as a high first row, low rows below it, and most predictions in the first.

    A reader's rows are about level. The last row, which is all that most papers give, hides this.
    """
    lines = ["answer in sentence   count      EM      F1   predictions there"]
    rows = metrics["by_sentence"] | {"after the first": metrics["after_first"], "all": metrics}
    for name, row in rows.items():
        em, f1 = (f"{row[key]:.2f}" if row["count"] else "-" for key in ("exact_match", "f1"))
        lines.append(f"{name:<18}{row['count']:>8}{em:>8}{f1:>8}{row['predicted_share']:>19.1f}%")
    return "\n".join(lines)


# ---- The command ----


@dataclass
class Settings:
    run: str | None = flag(None, "a run folder, or any extractive reader's folder or hub name")
    predictions: str | None = flag(None, 'instead of --run: any system\'s {"id": "answer"} file')
    dev: str | None = flag(None, "questions to score (default: download SQuAD's dev set)")
    paraphrased: str | None = flag(None, "the same questions in other words, to compare answers")
    json: bool = flag(False, "print only the metrics, as JSON")
    batch_size: int = flag(24, "windows read at once", command.COUNT)
    device: str | None = flag(None, command.DEVICE_HELP)
    fp32: bool = flag(False, command.FP32_HELP)

    def __post_init__(self) -> None:
        command.check(self)
        if (self.run is None) == (self.predictions is None):
            raise ValueError("give either --run or --predictions")
        if self.paraphrased and not self.run:
            raise ValueError("--paraphrased needs --run: it compares a model's distributions")


def evaluate(s: Settings) -> dict:
    """The marks of a file of predictions, or of a model. `notes` counts what was left out."""
    questions, notes = read_questions(s.dev or downloads.squad("dev"))
    if s.run is None:
        metrics, file_notes = score_file(str(s.predictions), questions)
        return metrics | {"notes": {"dev": notes, "predictions": file_notes}}

    device, precision = devices.prepare(s.device, "fp32" if s.fp32 else None, s.batch_size)
    reader, encoder = load_trained(s.run, device)
    answers = predict(reader, encoder, questions, precision, s.batch_size)
    notes.add_all(encoder.too_long([answer.example for answer in answers]))
    return score_answers(questions, answers) | {"notes": {"dev": notes}}


def main(s: Settings) -> None:
    metrics = evaluate(s)
    print(json.dumps(metrics, indent=1) if s.json else table(metrics))


if __name__ == "__main__":
    # With --paraphrased the command is the second lesson's, which builds on this file.
    command.run(main, Settings, __doc__, paraphrased="paraphrase:main_evaluate")
