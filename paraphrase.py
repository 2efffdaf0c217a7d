"""A second lesson: a model that has read the passage keeps its answer when a question is reworded.

    python paraphrase.py train.json --pivots de --out paraphrases.jsonl        make paraphrases
    python train.py --paraphrases paraphrases.jsonl --paraphrase-loss js       train with them
    python evaluate.py --run RUN --dev a.json --paraphrased b.json             measure

The paper is "Enhancing Question Answering Systems with Rephrasing Strategies: A Study on BERT
Sensitivity and Refinement Techniques".
"""

# What this file teaches: matching the question's very words is a shortcut too. A paraphrase can
# spoil it in two ways: as one more example, or by a loss that holds the two answers together.
# Both build on the first lesson's TrainingSet and Trainer, which know nothing of them.
#
# Shapes:  B rows    L the longest row    P of the rows are paraphrases    V views (see pghc.py)

import json
import math
from dataclasses import MISSING, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import evaluate
import train
from data import Batch, Encoder, Example, Question, TrainingSet, Window
from evaluate import Answer, score_answers
from pghc import NEVER, symmetric_kl
from plumbing import command, devices, downloads, writing
from plumbing.command import flag
from plumbing.models import load_trained
from plumbing.notes import printable
from plumbing.other_models import FLAN, OPUS, load_translators
from plumbing.questions import read_paraphrases, read_questions, read_reworded, same
from scorer import words

# ---- How far apart are two answers? ----


def js_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """(KL(p||m) + KL(q||m)) / 2, where m is the mean of p and q. Unlike KL, at most ln 2.

    Its square root is the JS distance: good to report, but its slope at zero is infinite.
    """
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(dim=-1) / 2


def wasserstein(log_p: Tensor, log_q: Tensor) -> Tensor:
    """How many tokens the probability must travel, on average, to turn p into q."""
    return (log_p.exp() - log_q.exp()).cumsum(dim=-1).abs().sum(dim=-1)


def over_context(logits: Tensor, context: Tensor) -> Tensor:
    """(..., B, 2, L) -> log-probabilities over the context alone, its first token in column 0.

    A longer question pushes its context to the right, so two rows cannot be compared as they are.
    """
    L = context.shape[1]
    columns = torch.arange(L, device=context.device)  # (L,)
    begins = context.int().argmax(dim=1, keepdim=True)  # (B, 1)
    source = (begins + columns).clamp(max=L - 1)  # (B, L): the column that each is taken from
    shifted = logits.gather(-1, source[:, None].expand_as(logits))
    beyond = columns >= context.sum(dim=1, keepdim=True)  # (B, L)
    return F.log_softmax(shifted.masked_fill(beyond[:, None], NEVER), dim=-1)


def consistency(log_p: Tensor, context: Tensor, origin: Tensor, kind: str) -> Tensor:
    """(P,): the loss between each of the last P rows and the row that it rewords.

    The paraphrase could stand in for PG's second view, but PG compares all tokens and this only
    the context's, and each has its own weight. So it is one more row, which PG doubles too.
    """
    aligned = over_context(log_p, context)  # (V, B, 2, L)
    originals, paraphrases = aligned.index_select(1, origin), aligned[:, -len(origin) :]
    distance = symmetric_kl if kind == "kl" else js_divergence
    return distance(originals, paraphrases).mean(dim=(0, 2))


# ---- Training ----


@dataclass
class PairedBatch(Batch):
    origin: Tensor  # (P,): the last P rows are paraphrases, of these rows

    def __len__(self) -> int:
        """A question and its paraphrase count as one in the step's mean."""
        return len(self.ids) - len(self.origin)


class PairedSet(TrainingSet):
    """Each window is followed into its batch by the same window under the reworded question."""

    def __init__(self, encoder: Encoder, examples: list[Example], reworded: dict[str, list[int]]):
        self.reworded = reworded  # a question's id -> its paraphrase's tokens
        super().__init__(encoder, examples)

    def room(self, example: Example) -> int:
        """The two must see the same context, so it is cut to fit beside the longer."""
        longer = max(example.question, self.reworded.get(example.id, []), key=len)
        return self.encoder.room(longer)

    def batch(self, windows: list[Window]) -> PairedBatch:
        origin, twins = [], []
        for i, window in enumerate(windows):
            if window.example.id in self.reworded:
                example = window.example._replace(question=self.reworded[window.example.id])
                twins.append(window._replace(example=example))
                origin.append(i)
        rows = super().batch(windows + twins)
        return PairedBatch(**vars(rows), origin=torch.tensor(origin, dtype=torch.int64))


class PairedTrainer(train.Trainer):
    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Fold each paraphrase's row into the loss of the row that it rewords."""
        assert isinstance(batch, PairedBatch)
        loss, kl, log_p = super().losses(batch)
        P = len(batch.origin)
        if P == 0:
            return loss, kl, log_p
        apart = consistency(log_p, batch.context, batch.origin, self.s.paraphrase_loss)  # (P,)
        extra = self.s.paraphrase_weight * apart
        if self.s.paraphrase_supervised:
            # Adding half of the difference turns the original's loss into the mean of the two.
            extra = extra + (loss[-P:] - loss[batch.origin]) / 2
        return loss[:-P].index_add(0, batch.origin, extra), kl[:-P], log_p


def train_reworded(s: train.Settings) -> dict:
    """train.train, with a training set and a trainer that know of paraphrases."""
    inputs = train.read_inputs(s)
    encoder = inputs.encoder
    inputs.files["paraphrases"] = str(s.paraphrases)
    texts, notes = read_paraphrases(str(s.paraphrases), inputs.questions)
    inputs.notes["paraphrases"] = notes
    tokens = [encoding.ids for encoding in encoder.tokenize(list(texts.values()))]
    reworded = dict(zip(texts, tokens, strict=True))

    # A paraphrase has its question's context and answer, so it is a whole example for free.
    examples = inputs.examples
    twins = [e._replace(question=reworded[e.id]) for e in examples if e.id in reworded]
    if s.paraphrase_loss == "augment":
        return train.fit_and_score(s, inputs, TrainingSet(encoder, examples + twins), train.Trainer)
    notes.add("cut_questions", encoder.too_long(twins)["cut_questions"])
    return train.fit_and_score(s, inputs, PairedSet(encoder, examples, reworded), PairedTrainer)


def main_train(s: train.Settings) -> None:
    """What `train.py --paraphrases` does."""
    print(evaluate.table(train_reworded(s)))


# ---- Measuring ----


def mean_distances(pairs: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Means over pairs of (2, N) log-probabilities, and over start and end."""
    rows = []
    for one, other in pairs:
        p, q = one.double(), other.double()
        js = js_divergence(p, q).clamp(min=0)
        rows.append(torch.stack([symmetric_kl(p, q), js.sqrt(), js, wasserstein(p, q)]))
    means = torch.stack(rows).mean(dim=(0, 2)).tolist()
    return dict(zip(["kl", "js", "js_divergence", "wasserstein"], means, strict=True))


def compare(
    questions: list[Question],
    answers: list[Answer],
    pairs: dict[int, Question],
    after: list[Answer],
) -> dict:
    """How much rewording changed the answers. `after` answers the questions in `pairs`."""
    before = [answers[i] for i in pairs]
    both = list(zip(before, after, strict=True))
    changed = sum(words(a.text) != words(b.text) for a, b in both)
    result: dict[str, Any] = {"count": len(both), "changed": 100 * changed / len(both)}
    for side, asked, said in (
        ("original", [questions[i] for i in pairs], before),
        ("paraphrased", list(pairs.values()), after),
    ):
        scores = score_answers(asked, said)
        # Two flat distributions are close whatever they say, so read the distances beside this.
        confidence = sum(answer.confidence for answer in said) / len(said)
        result[side] = {k: scores[k] for k in ("exact_match", "f1")} | {"confidence": confidence}
    return result | mean_distances([(a.log_p, b.log_p) for a, b in both])


def table(m: dict) -> str:
    lines = [f"{str(m['count']) + ' pairs':<18}      EM      F1   confidence"]
    for side in "original", "paraphrased":
        em, f1, confidence = (m[side][key] for key in ("exact_match", "f1", "confidence"))
        lines.append(f"{side:<18}{em:>8.2f}{f1:>8.2f}{confidence:>13.3f}")
    lines.append(
        f"answers changed {m['changed']:.1f}%, symmetric KL {m['kl']:.3f}, "
        f"JS distance {m['js']:.3f}, Wasserstein {m['wasserstein']:.2f} tokens"
    )
    return "\n".join(lines)


def evaluate_reworded(s: evaluate.Settings) -> dict:
    """A model's marks on --dev, and under "paraphrase" how it fares on --paraphrased."""
    questions, dev_notes = read_questions(s.dev or downloads.squad("dev"))
    pairs, notes = read_reworded(str(s.paraphrased), questions)
    device, precision = devices.prepare(s.device, "fp32" if s.fp32 else None, s.batch_size)
    assert s.run
    reader, encoder = load_trained(s.run[0], device, precision)
    answers = evaluate.predict(reader, encoder, questions, precision, s.batch_size)
    abstain = evaluate.may_abstain(encoder, questions)  # the same rule for both wordings
    reworded = list(pairs.values())
    after = evaluate.predict(reader, encoder, reworded, precision, s.batch_size, abstain)
    dev_notes.add_all(encoder.too_long([answer.example for answer in answers]))
    notes.add_all(encoder.too_long([answer.example for answer in after]))
    return score_answers(questions, answers) | {
        "paraphrase": compare(questions, answers, pairs, after),
        "notes": {"dev": dev_notes, "paraphrased": notes},
    }


def main_evaluate(s: evaluate.Settings) -> None:
    """What `evaluate.py --paraphrased` does."""
    metrics = evaluate_reworded(s)
    tables = f"{evaluate.table(metrics)}\n\n{table(metrics['paraphrase'])}"
    print(json.dumps(metrics, indent=1) if s.json else tables)


# ---- Making paraphrases ----
#
# Translate a question into another language and back. The meaning tends to survive the journey,
# and the wording does not. The further the language is from English, the more of both is lost.


@dataclass
class Settings:
    questions: str = flag(MISSING, "a file of English questions, in any form that train.py reads")
    pivots: list[str] = flag(None, "a chain: de fr is en > de > fr > en", nargs="+", required=True)
    out: str = flag(None, "JSON lines to write, or to continue", required=True)
    translator: str = flag(
        FLAN, f"one T5-like model for all pairs, or a model for each, such as {OPUS}"
    )
    batch_size: int = flag(32, "questions translated at once", command.COUNT)
    device: str | None = flag(None, command.DEVICE_HELP)

    def __post_init__(self) -> None:
        command.check(self)


def back_translate(s: Settings, questions: list[Question]) -> None:
    """Write a line to s.out for each of these questions that has none there yet."""
    journey = ["en", *s.pivots, "en"]
    route = f"{'>'.join(journey)} with {s.translator}"
    with writing.json_lines(Path(s.out), "route", "--out") as (rows, append):
        asked = {(route, q.id, q.text) for q in questions}
        if any((row["route"], row.get("id"), row.get("question")) not in asked for row in rows):
            raise ValueError(f"{s.out} is not of these questions by {route}: use another --out")
        done = {row["id"] for row in rows}
        todo = [q for q in questions if q.id not in done]
        todo.sort(key=lambda q: len(q.text))  # to pad less
        device, _ = devices.prepare(s.device, "fp32")
        legs = load_translators(s.translator, list(pairwise(journey)), device) if todo else []
        for i in tqdm(range(0, len(todo), s.batch_size), "translating"):
            chunk = todo[i : i + s.batch_size]
            texts = [q.text for q in chunk]
            for translate in legs:
                texts = translate(texts)
            for q, text in zip(chunk, texts, strict=True):
                append({"route": route, "id": q.id, "question": q.text, "paraphrase": text})
    unchanged = sum(same(row["question"], row["paraphrase"]) for row in rows) / len(rows)
    print(printable(f"{s.out}: {len(rows)} paraphrases, {unchanged:.1%} left unchanged"))


def main(s: Settings) -> None:
    back_translate(s, read_questions(s.questions)[0])


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
