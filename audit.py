"""Is this data biased by position? Does this model lean on it? Did the remedy help?

python audit.py --dev mine.json                              the data alone, in seconds
python audit.py --dev mine.json --run my/reader              and a model
python audit.py --dev mine.json --run runs/a runs/b runs/c   several, in one table
"""

# What this file teaches: a low F1 on late answers does not prove a bias, since late answers may
# simply be harder. To know, change the position and nothing else, and see if the answer changes.
# Then ask whether the difference is larger than the luck of the sample. The design is that of
# "Lost in the Middle" (Liu et al., 2023).
#
# Shapes:  Q questions    R runs of one setting, which differ by seed

if __name__ == "__main__":
    import plumbing.ctrl_c  # noqa: F401  (stops quietly while torch loads)

import json
import random
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data import BUCKETS, Encoder, Question
from evaluate import Answer, em_and_f1, mostly_unspaced, predict, words
from plumbing import audit_output, command, flags, squad
from plumbing.devices import best_precision, pick_device
from plumbing.flags import flag
from plumbing.models import load_trained
from plumbing.names import group_by_setting
from plumbing.notes import Notes
from plumbing.questions import read_questions
from plumbing.sentences import is_unmarked, sentence_starts

FIFTHS = ["0-20%", "20-40%", "40-60%", "60-80%", "80-100%"]  # of the way through a context
PLACES = ["first", "middle", "last", "as written"]  # of the answer's sentence
DRAWS = 2000  # of each resampling
# The default sample: so many questions, or fewer if their contexts pass so many tokens.
QUESTIONS, TOKENS = 200, 36_000


# ---- Is this data biased? ----


def against_chance(counts: np.ndarray, chance: np.ndarray, names: list[str]) -> dict[str, Any]:
    """The answers' share of each bin, beside the share that chance would put there.

    The `skew` is the percentage of answers that would have to change bins to look like chance.
    A small file has some skew by luck alone: `luck` is as much as that gives 99 times in 100.
    """
    Q = int(counts.sum())
    # Halved, because an answer that moves mends two bins: the one it leaves and the one it joins.
    skew = np.abs(counts / Q - chance).sum() / 2
    # Make up many fair files of the same size, and measure their skew the same way.
    lucky = np.random.default_rng(0).multinomial(Q, chance, DRAWS)  # (DRAWS, bins)
    luck = np.quantile(np.abs(lucky / Q - chance).sum(axis=1) / 2, 0.99)
    bins = zip(names, (100 * counts / Q).tolist(), (100 * chance).tolist(), strict=True)
    rows = {name: {"share": share, "chance": expected} for name, share, expected in bins}
    return {"bins": rows, "count": Q, "skew": float(100 * skew), "luck": float(100 * luck)}


def audit_data(questions: list[Question]) -> dict[str, Any]:
    """Where the answers lie. By chance, every character is as likely as any other to be in one."""
    questions = [q for q in questions if q.spans]
    if not questions:
        raise ValueError("no answer is in its context, so there is nothing to audit")
    contexts = {q.context for q in questions}
    starts = {context: sentence_starts(context) for context in contexts if not is_unmarked(context)}
    by_fifth, by_sentence, chance = np.zeros((3, 5))
    for q in questions:
        start, stop = q.spans[0]
        by_fifth[5 * (start + stop) // (2 * len(q.context))] += 1  # where its middle is
        if q.context in starts:
            edges = starts[q.context][:5]  # the last bucket runs on to the end
            by_sentence[bisect_right(edges, start) - 1] += 1
            # So a long sentence draws more answers, and a context of one sentence draws them all.
            chance[: len(edges)] += np.diff([*edges, len(q.context)]) / len(q.context)

    # Both views are needed: "always the last sentence" is spread over the buckets by number.
    views = {"by_place": against_chance(by_fifth, np.full(5, 0.2), FIFTHS)}
    if starts:
        views["by_sentence"] = against_chance(by_sentence, chance / chance.sum(), BUCKETS)
    skew = max((view["skew"] for view in views.values() if view["skew"] > view["luck"]), default=0)
    # The line at 25 is a rule of thumb. It is well above all of SQuAD, on which BERT learns to
    # read, and well below the subsets on which it does not.
    if skew == 0:
        verdict = "No sign of bias: chance could have placed this many answers so."
    elif skew < 25:
        verdict = f"A mild lean: {skew:.0f}% of the answers would have to move to look like chance."
    else:
        verdict = f"Biased: {skew:.0f}% of the answers would have to move to look like chance."
    return views | {"biased": skew >= 25, "verdict": verdict}


# ---- Does this model lean on position? ----


class Probe(NamedTuple):
    """A question, and its context taken apart so that one sentence can be moved.

    as written   b A c d e
    first        A b c d e       The words are the same in each, and so is the question.
    middle       b c A d e       A model that reads gives one answer to all of them.
    last         b c d e A
    """

    question: Question
    sentences: list[str]  # all of a short context, or the answer's neighbours in a long one
    k: int  # the one that holds the answer
    skipped: int  # how many were left off the front

    def placed(self, place: str) -> Question:
        """The same question and the same sentences, with the answer's put in this place."""
        others = self.sentences[: self.k] + self.sentences[self.k + 1 :]
        gaps = {"first": 0, "middle": len(others) // 2, "last": len(others), "as written": self.k}
        others.insert(gaps[place], self.sentences[self.k])
        space = "" if mostly_unspaced(self.question.context) else " "
        return self.question._replace(context=space.join(others), spans=[])


def count_tokens(q: Question, encoder: Encoder) -> int | None:
    """The length of its context, or None if that takes more than one window."""
    (example,) = encoder.examples([q], Notes(None))
    return len(example.passage.ids) if len(encoder.windows(example)) == 1 else None


def make_probe(q: Question, encoders: list[Encoder]) -> Probe | str:
    """A probe that fits one window of every model, or the reason why there is none."""
    if not q.spans:
        return "unplaced_answer"
    starts = sentence_starts(q.context)
    if len(starts) == 1 or is_unmarked(q.context):
        return "one_sentence"
    start, stop = q.spans[0]
    k = bisect_right(starts, start) - 1
    if bisect_right(starts, stop - 1) - 1 != k:
        return "several_sentences"
    sentences = [q.context[a:b].strip() for a, b in pairwise([*starts, len(q.context)])]
    # The end of one window is the middle of the next, so over several, "last" would mean nothing.
    for reach in len(sentences), 2, 1:
        skipped = max(k - reach, 0)
        probe = Probe(q, sentences[skipped : k + reach + 1], k - skipped, skipped)
        if all(count_tokens(probe.placed("last"), encoder) for encoder in encoders):
            return probe
    return "too_long"


def sample_probes(
    questions: list[Question], encoders: list[Encoder], size: int | None, notes: Notes
) -> list[Probe]:
    """Draw questions at random until there are enough, and count those that had to be passed."""
    probes: list[Probe] = []
    passed: dict[str, list[str]] = {}
    tokens = 0
    for q in random.Random(0).sample(questions, len(questions)):
        probe = make_probe(q, encoders)
        if isinstance(probe, str):
            passed.setdefault(probe, []).append(q.id)
            continue
        probes.append(probe)
        tokens += count_tokens(probe.placed("last"), encoders[0]) or 0
        if len(probes) == (size or QUESTIONS) or (size is None and tokens > TOKENS):
            break
    for reason, ids in passed.items():
        notes.add(reason, ids)
    if not probes:
        raise ValueError("no question can be probed: see the counts above")
    return probes


def ask_everywhere(
    reader: torch.nn.Module, encoder: Encoder, probes: list[Probe], precision: str, batch_size: int
) -> list[dict[str, Answer]]:
    """For each probe, the model's answer with the sentence in each place."""
    asked = [{place: probe.placed(place) for place in PLACES} for probe in probes]
    # "As written" is often one of the other three, and is then read only once.
    distinct = {(q.text, q.context): q for places in asked for q in places.values()}
    answers = predict(reader, encoder, list(distinct.values()), Notes(None), precision, batch_size)
    given = dict(zip(distinct, answers, strict=True))
    return [{place: given[q.text, q.context] for place, q in row.items()} for row in asked]


def marks(probes: list[Probe], answers: list[dict[str, Answer]]) -> np.ndarray:
    """(4, Q): each question's F1 in each of the PLACES, in percent."""
    f1 = np.zeros((len(PLACES), len(probes)))
    for j, (probe, given) in enumerate(zip(probes, answers, strict=True)):
        q = probe.question
        f1[:, j] = [em_and_f1(given[place].text, q.answers, q.context)[1] for place in PLACES]
    return 100 * f1


def interval(one: np.ndarray, other: np.ndarray, same_runs: bool = False) -> list[float]:
    """A 95% interval for the mean of `one` minus the mean of `other`. Both are (R, Q).

    The bootstrap: what would another sample have given? Draw Q of our own questions, with
    repeats, and see. It is *paired*: both sides get the same draw, so a question that is hard
    for both cancels out. The seeds are drawn again too, since they are luck as well.
    """
    rng = np.random.default_rng(0)
    Q = one.shape[1]
    differences = []
    for _ in range(DRAWS):
        questions = rng.integers(Q, size=Q)
        runs = rng.integers(len(one), size=len(one))
        other_runs = runs if same_runs else rng.integers(len(other), size=len(other))
        differences.append(one[runs][:, questions].mean() - other[other_runs][:, questions].mean())
    return np.quantile(differences, [0.025, 0.975]).tolist()


def judge(f1: np.ndarray) -> dict[str, Any]:
    """(R, 4, Q) marks -> the F1 in each place, the gap between first and last, and a verdict."""
    first, middle, last, _ = f1.swapaxes(0, 1)  # (R, Q) each
    gap = float(first.mean() - last.mean())
    low, high = interval(first, last, same_runs=True)
    # A model trained on sentence 3 fails at both ends alike, so its gap is 0.
    hump = min(interval(middle, end, same_runs=True)[0] for end in (first, last))
    end = "start" if gap > 0 else "end"
    if f1.shape[2] < 30:
        verdict = "Too few questions to tell: it takes 30, and better 200."
    elif hump > 0:
        verdict = "It leans on position: it does best with the answer in the middle."
    elif low <= 0 <= high:
        verdict = f"No lean is shown, though one of up to {max(-low, high):.0f} F1 could be hiding."
    elif abs(gap) < 10:  # moving a sentence can also part a "she" from her name
        verdict = f"It leans a little towards the {end} of the context."
    else:
        verdict = f"It leans heavily on position: it looks for answers at the {end} of the context."
    by_run = f1.mean(axis=2)  # (R, 4)
    spread = by_run.std(axis=0, ddof=1).tolist() if len(f1) > 1 else [None] * len(PLACES)
    return {
        "count": f1.shape[2],
        "f1": dict(zip(PLACES, by_run.mean(axis=0).tolist(), strict=True)),
        "spread": dict(zip(PLACES, spread, strict=True)),
        "gap": gap,
        "interval": [low, high],
        "verdict": verdict,
    }


def share_changed(answers: list[dict[str, Answer]]) -> float:
    """The percentage of questions that did not get one answer in all three places."""
    said = [{tuple(words(given[place].text)) for place in PLACES[:3]} for given in answers]
    return 100 * sum(len(texts) > 1 for texts in said) / len(said)


# ---- Did the remedy help? ----


def difference(f1: np.ndarray, base: np.ndarray) -> dict[str, Any]:
    """How one setting's (R, 4, Q) marks differ from another's: in F1 as written, and in the gap."""
    pairs = {
        "f1": (f1[:, 3], base[:, 3]),
        "gap": (f1[:, 0] - f1[:, 2], base[:, 0] - base[:, 2]),
    }
    return {
        name: {"change": float(one.mean() - other.mean()), "interval": interval(one, other)}
        for name, (one, other) in pairs.items()
    }


def for_reading(run: str, probe: Probe, given: dict[str, Answer]) -> dict[str, Any]:
    """One line of --answers. Sentences are counted from 1, in the whole context."""
    q, answer = probe.question, given["as written"]
    shown = probe.placed("as written").context
    starts = [0]  # of the probe's sentences in `shown`
    for before, sentence in pairwise(probe.sentences):
        starts.append(shown.index(sentence, starts[-1] + len(before)))
    return {
        "run": run,
        "id": q.id,
        "question": q.text,
        "answers": q.answers,
        "sentence": probe.skipped + probe.k + 1,
        "prediction": answer.text,
        "predicted_sentence": probe.skipped + bisect_right(starts, answer.start or 0),
        "f1": 100 * em_and_f1(answer.text, q.answers, q.context)[1],
        "moved": {place: given[place].text for place in PLACES[:3]},
        "context": shown,
    }


# ---- The command ----


@dataclass
class Settings:
    dev: str | None = flag(None, "questions with answers (default: download SQuAD's dev set)")
    run: list[str] | None = flag(None, "run folders, model folders or hub names", nargs="+")
    sample: int | None = flag(None, "questions to probe (default: up to 200)", flags.COUNT)
    json: bool = flag(False, "print only the figures, as JSON; plot.py can draw that")
    answers: str | None = flag(None, "write each probed question and its answers to this file")
    batch_size: int = flag(24, "windows read at once", flags.COUNT)
    device: str | None = flag(None, flags.DEVICE_HELP)
    fp32: bool = flag(False, flags.FP32_HELP)

    def __post_init__(self) -> None:
        flags.check(self)
        if not self.run:
            flags.ignored(
                self, "without --run", "sample", "answers", "batch_size", "device", "fp32"
            )


def audit(s: Settings) -> dict[str, Any]:
    """The three questions in turn. Returns what --json prints."""
    if s.run and s.answers:
        audit_output.check_answers_file(Path(s.answers))
    path = s.dev or squad.download("dev")
    questions, notes = read_questions(path)
    result: dict[str, Any] = {"data": audit_data(questions), "notes": notes}
    if result["data"]["biased"] and "by_sentence" in result["data"]:
        result["data"]["remedy"] = audit_output.remedy(path)
    if not s.run:
        return result

    # Every model gets the same probes, or their marks could not be paired.
    device = pick_device(s.device)
    precision = "fp32" if s.fp32 else best_precision(device)
    models = {run: load_trained(run, device) for run in s.run}
    probes = sample_probes(questions, [encoder for _, encoder in models.values()], s.sample, notes)
    answers = {
        run: ask_everywhere(reader, encoder, probes, precision, s.batch_size)
        for run, (reader, encoder) in models.items()
    }
    if s.answers:
        lines = [
            for_reading(run, *both)
            for run in models
            for both in zip(probes, answers[run], strict=True)
        ]
        audit_output.write_answers(Path(s.answers), lines)

    # One row for each setting. The first is the one that the others are compared with.
    result["settings"] = []
    base = None
    for name, runs in group_by_setting(list(models)).items():
        f1 = np.stack([marks(probes, answers[run]) for run in runs])  # (R, 4, Q)
        changed = float(np.mean([share_changed(answers[run]) for run in runs]))
        setting = {"name": name, "runs": runs, "probe": judge(f1) | {"changed": changed}}
        if base is None:
            base = f1
            result["probe"] = setting["probe"]
        else:
            setting["against_first"] = difference(f1, base)
        result["settings"].append(setting)
    return result


def main(s: Settings) -> None:
    result = audit(s)
    print(json.dumps(result, indent=1) if s.json else audit_output.report(result))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
