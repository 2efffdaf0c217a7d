"""Score a model or a file of answers, and show which sentences it fails on.

text -> tokens -> encoder -> span scores -> loss -> [answer]

python evaluate.py --run runs/my-run
python evaluate.py --run my/reader runs/seed0 runs/seed1    several, in one table
python evaluate.py --predictions answers.json
"""

# What this file teaches: how two rows of scores become an answer, and why one average of its marks
# (scorer.py) is not enough. A model that cheats looks merely weak until those marks are split by
# the sentence that holds the answer.
#
# Shapes:  B rows in a batch    L the longest row    N a context's tokens    A the longest answer

import json
import statistics
import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from bert import Layout
from data import BUCKETS, FIFTHS, MAX_ANSWER, Encoder, Example, Passage, Question, buckets
from pghc import NEVER
from plumbing import command, devices, downloads
from plumbing.command import flag
from plumbing.folders import group_by_setting
from plumbing.models import load_trained
from plumbing.notes import Notes, aligned, with_spread
from plumbing.questions import nearest, read_predictions, read_questions
from scorer import em_and_f1, words

# ---- From logits to an answer ----


class Answer(NamedTuple):
    """The table needs the first two. ask.py and paraphrase.py also look at how sure it was."""

    text: str
    start: int | None  # its first character in the context; None for an empty answer
    log_p: Tensor  # (2, N): the start and end distributions over the context's tokens
    confidence: float  # the mean probability of the chosen start and end
    example: Example  # what was asked, in tokens
    none: Tensor  # (2,): what [CLS], which stands for "no answer", scores on log_p's scale


def span_scores(logits: Tensor, A: int) -> Tensor:
    """(B, 2, L) -> (B, L, A), where [b, i, n] is the score of the span from token i to i + n."""
    start, end = logits.unbind(dim=1)  # (B, L) each
    # Beside each token, put the end logits of the A tokens from there on.
    ends = F.pad(end, (0, A - 1), value=-torch.inf).unfold(1, A, 1)  # (B, L, A)
    return start[..., None] + ends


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
    spans = span_scores(logits.masked_fill(~context[:, None], -torch.inf), A)  # (B, L, A)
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


def may_abstain(encoder: Encoder, questions: list[Question]) -> bool:
    """Where some questions have no answer. If none has one, they may be new: the reader decides."""
    answered = [bool(q.answers) for q in questions]
    return not all(answered) if any(answered) else encoder.abstains


@torch.no_grad()
def predict(
    reader: torch.nn.Module,  # a Reader from pghc.py, or anything that gives logits as it does
    encoder: Encoder,
    questions: list[Question],
    precision: str = "fp32",
    batch_size: int = 24,
    abstain: bool | None = None,  # may it? By default, as may_abstain says
    progress: bool = True,  # show a bar, if there is a terminal
) -> list[Answer]:
    """The best span over all of each question's windows.

    There is no prior here and no position noise. Those were scaffolding for training, and the
    reader now stands alone.
    """
    reader.eval()  # switches dropout off
    device = next(reader.parameters()).device
    if abstain is None:
        abstain = may_abstain(encoder, questions)

    # 1. Cut the windows, each with the number i of its question.
    examples = encoder.examples(questions)
    windows = [(i, w) for i, example in enumerate(examples) for w in encoder.windows(example)]
    # Order cannot change an answer, so put rows of a length together and pad less.
    windows.sort(key=lambda iw: encoder.length(iw[1]))

    # 2. Read them. For question i, keep the best (score, first, last) so far, and the logits
    # (2, N) of its whole context, put together from its windows. Keep [CLS]'s two logits as well.
    best: dict[int, tuple[float, int, int]] = {}
    merged = [torch.full((2, len(example.passage.ids)), NEVER) for example in examples]
    none = torch.full((len(examples), 2), torch.inf)
    batches = range(0, len(windows), batch_size)
    for n in tqdm(batches, "reading", leave=False, disable=None) if progress else batches:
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
            # Most windows of a long context rightly say "not here". The least sure of that counts.
            if logits[row, :, 0].sum() < none[i].sum():
                none[i] = logits[row, :, 0]

    # 3. Turn each question's best span back into text.
    answers = []
    for i, (q, example) in enumerate(zip(questions, examples, strict=True)):
        log_p = F.log_softmax(merged[i], dim=-1)  # (2, N)
        log_none = none[i] - merged[i].logsumexp(dim=-1)  # (2,)
        # An empty context has no window. Otherwise, "no answer" competes as one more span.
        if i not in best or (abstain and none[i].sum() > best[i][0]):
            answers.append(Answer("", None, log_p, 0.0, example, log_none))
            continue
        _, first, last = best[i]
        text, start = cut(q.context, example.passage, first, last)
        confidence = (log_p[0, first].exp() + log_p[1, last].exp()) / 2
        answers.append(Answer(text, start, log_p, float(confidence), example, log_none))
    return answers


# ---- From marks to the table ----


def score(questions: list[Question], texts: list[str | None], starts: list[int | None]) -> dict:
    """EM and F1 in percent, overall and by sentence. `starts` places each text in its context."""
    squad_2 = not all(q.answers for q in questions)
    marks = []
    for q, text in zip(questions, texts, strict=True):
        # Where a reader may abstain, a true answer such as "." must not reward it for that.
        truths = [truth for truth in q.answers if words(truth)] if squad_2 else q.answers
        marks.append(em_and_f1(text, truths, q.context))

    def summary(truth: list, landed: list, *wanted: object) -> dict[str, Any]:
        """The marks of the questions answered in these bins, and how often the model went there.

        That share is the giveaway: a reader's is close to the bins' share of the questions.
        """
        rows = [mark for mark, bin in zip(marks, truth, strict=True) if bin in wanted]
        em = 100 * sum(em for em, _ in rows) / len(rows) if rows else None
        f1 = 100 * sum(f1 for _, f1 in rows) / len(rows) if rows else None
        share = 100 * sum(bin is not None and bin in wanted for bin in landed) / len(questions)
        return {"exact_match": em, "f1": f1, "count": len(rows), "predicted_share": share}

    def fifths(places: list[int | None]) -> list[str | None]:
        both = zip(questions, places, strict=True)
        return [None if at is None else FIFTHS[5 * at // len(q.context)] for q, at in both]

    # If any true answer is in sentence 1, the shortcut can reach it. So the earliest one counts.
    true_starts = [min(q.spans)[0] if q.spans else None for q in questions]
    sentences = buckets(questions, true_starts), buckets(questions, starts)
    places = fifths(true_starts), fifths(starts)
    # None is the bin of a question whose answer has no known sentence. It counts overall.
    metrics = summary(*sentences, *BUCKETS, None) | {
        "by_sentence": {bucket: summary(*sentences, bucket) for bucket in BUCKETS},
        "after_first": summary(*sentences, *BUCKETS[1:]),
        "by_place": {fifth: summary(*places, fifth) for fifth in FIFTHS},
    }
    if squad_2:
        has_answer = [bool(q.answers) for q in questions]
        answered = [None if text is None else bool(text.strip()) for text in texts]
        metrics["answerable"] = summary(has_answer, answered, True)
        metrics["unanswerable"] = summary(has_answer, answered, False)
    return metrics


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
        span = nearest(q.context, text, true_start) if text else None
        starts.append(span[0] if span else None)

    notes = Notes(path)
    unplaced = [q.id for q, start in zip(questions, starts, strict=True) if start is None]
    notes.add("missing", [id for id in unplaced if id not in given])
    notes.add("unplaced", [id for id in unplaced if given.get(id, "").strip()])
    notes.add("unknown", [id for id in given if id not in known])
    return score(questions, [given.get(q.id) for q in questions], starts), notes


def rows_of(metrics: dict) -> dict[str, dict]:
    rows = metrics["by_sentence"] | {"after the first": metrics["after_first"]}
    # In long documents nearly every answer is in "5+", which then says nothing.
    placed = sum(row["count"] for row in metrics["by_sentence"].values())
    if rows["5+"]["count"] > 0.75 * placed:
        rows |= {f"{fifth} of the way": row for fifth, row in metrics["by_place"].items()}
    if "unanswerable" in metrics:
        rows |= {"has an answer": metrics["answerable"], "no answer": metrics["unanswerable"]}
    return rows | {"all": metrics}


def table(metrics: dict) -> str:
    """A cheat shows as a high first row, low rows below it, and most predictions in the first.

    A reader's rows are about level. The last row, which is all that most papers give, hides this.
    """
    lines = ["answer in sentence   count      EM      F1   predictions there"]
    for name, row in rows_of(metrics).items():
        em, f1 = (f"{row[key]:.2f}" if row["count"] else "-" for key in ("exact_match", "f1"))
        lines.append(f"{name:<18}{row['count']:>8}{em:>8}{f1:>8}{row['predicted_share']:>19.1f}%")
    return "\n".join(lines)


def over_seeds(runs: list[dict]) -> dict[str, dict]:
    """For each row that has questions, the mean F1 of these runs, and its standard deviation."""
    found = {}
    for name, row in rows_of(runs[0]).items():
        if row["count"]:
            f1 = [rows_of(run)[name]["f1"] for run in runs]
            spread = statistics.stdev(f1) if len(f1) > 1 else None
            found[name] = {"count": row["count"], "f1": statistics.mean(f1), "spread": spread}
    return found


def side_by_side(settings: list[dict]) -> str:
    """A column of F1 for each setting."""
    lines = [["F1, answer in sentence", "count", *(setting["name"] for setting in settings)]]
    lines.append(["runs", "", *(str(len(setting["runs"])) for setting in settings)])
    for name in settings[0]["rows"]:
        rows = [setting["rows"][name] for setting in settings]
        cells = [with_spread(row["f1"], row["spread"]) for row in rows]
        lines.append([name, str(rows[0]["count"]), *cells])
    return "\n".join(aligned(lines))


# ---- The command ----


@dataclass
class Settings:
    run: list[str] | None = flag(None, "run folders, model folders or hub names", nargs="+")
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
        if self.paraphrased and len(self.run or []) != 1:
            raise ValueError("--paraphrased needs one --run: it compares a model's distributions")


def evaluate(s: Settings) -> dict:
    """The marks of a file of predictions, or of a model. `notes` counts what was left out."""
    questions, notes = read_questions(s.dev or downloads.squad("dev"))
    if s.run is None:
        metrics, file_notes = score_file(str(s.predictions), questions)
        return metrics | {"notes": {"dev": notes, "predictions": file_notes}}

    device, precision = devices.prepare(s.device, "fp32" if s.fp32 else None, s.batch_size)
    metrics = {}
    groups = group_by_setting(s.run)
    for run in sum(groups.values(), []):
        reader, encoder = load_trained(run, device, precision)
        answers = predict(reader, encoder, questions, precision, s.batch_size)
        notes.add_all(encoder.too_long([answer.example for answer in answers]))
        metrics[run] = score_answers(questions, answers)
    if len(s.run) == 1:
        return metrics[s.run[0]] | {"notes": {"dev": notes}}
    settings = [
        {"name": name, "runs": runs, "rows": over_seeds([metrics[run] for run in runs])}
        for name, runs in groups.items()
    ]
    return {"settings": settings, "by_run": metrics, "notes": {"dev": notes}}


def main(s: Settings) -> None:
    metrics = evaluate(s)
    if s.json:
        print(json.dumps(metrics, indent=1))
    else:
        print(side_by_side(metrics["settings"]) if "settings" in metrics else table(metrics))


if __name__ == "__main__":
    # With --paraphrased the command is the second lesson's, which builds on this file.
    command.run(main, Settings, __doc__, paraphrased="paraphrase:main_evaluate")
