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

import json
import random
import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data import BUCKETS, FIFTHS, Encoder, Question
from evaluate import Answer, may_abstain, predict
from plumbing import audit_output, command, devices, downloads, writing
from plumbing.command import flag
from plumbing.folders import group_by_setting
from plumbing.models import load_trained
from plumbing.notes import Notes
from plumbing.questions import read_questions
from scorer import em_and_f1, mostly_unspaced, words
from sentences import marked_sentences, sentence_at

PLACES = ["first", "middle", "last", "as written"]  # of the answer's sentence
DRAWS = 2000  # of each resampling
# The default sample: so many questions, or fewer if their contexts pass so many tokens.
QUESTIONS, TOKENS = 200, 36_000


# ---- Is this data biased? ----


class Choice(NamedTuple):
    """Where an answer is, among the places where it could have been.

    A place is a sentence that it could begin in. One that spans three cannot begin in the last two.
    """

    taken: int  # its own place
    lengths: np.ndarray  # for each place, that sentence's characters
    sentences: np.ndarray  # for each place, its index in BUCKETS
    fifths: np.ndarray  # for each place, the fifth of the context that the answer would be in


def choice(starts: list[int], size: int, start: int, stop: int) -> Choice:
    """For the answer context[start:stop]. The context has `size` characters."""
    first = sentence_at(starts, start)
    spanned = sentence_at(starts, stop - 1) - first + 1
    edges = np.array([*starts, size])
    begins, ends = edges[:-spanned], edges[spanned:]  # of its sentences, in each place
    # Its middle stays as far along its sentences as it is now. So an answer that fills a sentence
    # is never expected at the context's very edge, where it cannot be.
    along = ((start + stop) / 2 - begins[first]) / (ends[first] - begins[first])
    middles = begins + along * (ends - begins)
    places = np.arange(len(begins))
    return Choice(
        first, np.diff(edges)[places], places.clip(max=4), (5 * middles // size).astype(int)
    )


def skew(shares: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """The percentage of answers that would have to change bins for `shares` to be `chance`."""
    # Halved, because an answer that moves mends two bins: the one it leaves and the one it joins.
    return 100 * np.abs(shares - chance).sum(axis=-1) / 2


def against_chance(choices: list[Choice], by_sentence: bool, risk: float) -> dict[str, Any]:
    """The answers' share of each bin, beside the share that chance would put there.

    A small file has some skew by luck alone. A fair one passes `luck` only with this `risk`.
    """
    counts, by_length, alike = np.zeros((3, 5))
    for c in choices:
        bins = c.sentences if by_sentence else c.fifths
        counts[bins[c.taken]] += 1
        by_length += np.bincount(bins, c.lengths, minlength=5) / c.lengths.sum()
        alike += np.bincount(bins, minlength=5) / len(bins)
    # Two writers of questions are fair. One points at the text blindly, and so hits long sentences
    # more often. The other picks any sentence alike. The data is held against the nearer of them.
    Q = len(choices)
    shares = counts / Q
    chance = min(by_length / Q, alike / Q, key=lambda fair: float(skew(shares, fair)))
    # Make up many fair files of the same size, and measure their skew the same way.
    lucky = np.random.default_rng(0).multinomial(Q, chance / chance.sum(), DRAWS)  # (DRAWS, 5)
    luck = np.quantile(skew(lucky / Q, chance), 1 - risk, method="higher")
    names = BUCKETS if by_sentence else FIFTHS
    rows = {
        name: {"share": 100 * shares[i], "chance": 100 * chance[i]} for i, name in enumerate(names)
    }
    return {"bins": rows, "count": Q, "skew": float(skew(shares, chance)), "luck": float(luck)}


def word_starts(text: str) -> list[int]:
    word = r"\S" if mostly_unspaced(text) else r"\S+"
    return [0, *[found.start() for found in re.finditer(word, text)][1:]]


def audit_data(questions: list[Question]) -> dict[str, Any]:
    """Where the answers lie, against where they could have lain."""
    # Four wordings of a question are one answer. Counted as four, luck would look like a pattern.
    answers = {(q.context, q.spans[0][0]): q.spans[0][1] for q in questions if q.spans}
    if not answers:
        raise ValueError("no answer is in its context, so there is nothing to audit")
    sentences = marked_sentences(context for context, _ in answers)
    # An answer with no other sentence to be in says nothing about sentences, and would only water
    # down what the others say. It can still lean within its context, so there words stand in.
    movable: list[Choice] = []
    fixed: list[tuple[str, int, int]] = []
    for (context, start), stop in answers.items():
        found = choice(sentences.get(context, [0]), len(context), start, stop)
        if len(found.lengths) > 1:
            movable.append(found)
        else:
            fixed.append((context, start, stop))

    # Both views are needed: "always the last sentence" is spread over the buckets by number.
    wanted = {"by_sentence": movable, "by_place": movable} if movable else {}
    if len(fixed) > len(movable):
        in_words = cache(word_starts)
        by_word = [choice(in_words(text), len(text), start, stop) for text, start, stop in fixed]
        wanted["by_place_unmovable" if movable else "by_place"] = by_word
    # Each view could raise a false alarm, so they share the 1 in 100 that is allowed.
    risk = 0.01 / len(wanted)
    views = {name: against_chance(c, name == "by_sentence", risk) for name, c in wanted.items()}
    shown = {name: v["skew"] for name, v in views.items() if v["skew"] > v["luck"]}
    worst = max(shown.values(), default=0)
    # The line at 25 is a rule of thumb. It is well above all of SQuAD, on which BERT learns to
    # read, and well below the subsets on which it does not.
    if worst == 0:
        verdict = "No sign of bias: chance could have placed this many answers so."
    else:
        grade = "Biased" if worst >= 25 else "A mild lean"
        verdict = f"{grade}: {worst:.0f}% of the answers would have to move to look like chance."
    curable = any(shown[name] >= 25 for name in shown if wanted[name] is movable)
    return views | {"biased": worst >= 25, "curable": curable, "verdict": verdict}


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
    cut: bool  # were any left off, at either end?

    def placed(self, place: str) -> Question:
        """The same question and the same sentences, with the answer's put in this place."""
        others = self.sentences[: self.k] + self.sentences[self.k + 1 :]
        gaps = {"first": 0, "middle": len(others) // 2, "last": len(others), "as written": self.k}
        others.insert(gaps[place], self.sentences[self.k])
        space = "" if mostly_unspaced(self.question.context) else " "
        return self.question._replace(context=space.join(others), spans=[])


class Prober:
    """Makes probes that fit one window of every model. It measures each text only once."""

    def __init__(self, encoders: list[Encoder]):
        self.encoders = encoders
        self.starts = cache(lambda context: marked_sentences([context]).get(context, [0]))
        self.tokens = cache(lambda i, text: len(next(encoders[i].tokenize([text])).ids))

    def fits(self, q: Question) -> bool:
        for i, encoder in enumerate(self.encoders):
            if self.tokens(i, q.context) > encoder.room(next(encoder.tokenize([q.text])).ids):
                return False
        return True

    def probe(self, q: Question) -> Probe | str:
        """A probe, or the reason why there is none."""
        if not q.spans:
            return "unplaced_answer"
        starts = self.starts(q.context)
        if len(starts) == 1:
            return "one_sentence"
        start, stop = q.spans[0]
        k = sentence_at(starts, start)
        if sentence_at(starts, stop - 1) != k:
            return "several_sentences"
        # The end of one window is the middle of the next, so over several, "last" would mean
        # nothing. A long context is therefore cut to the answer's neighbours.
        edges = [*starts, len(q.context)]
        for reach in [len(starts), 2, 1] if self.fits(q) else [2, 1]:
            skipped = max(k - reach, 0)
            kept = pairwise(edges[skipped : k + reach + 2])
            sentences = [q.context[a:b].strip() for a, b in kept]
            probe = Probe(q, sentences, k - skipped, skipped, cut=len(sentences) < len(starts))
            if self.fits(probe.placed("last")):
                return probe
        return "too_long"


def sample_probes(
    questions: list[Question], encoders: list[Encoder], size: int | None
) -> tuple[list[Probe], dict[str, list[str]]]:
    """Draw questions at random until there are enough. Also the ids passed over, by reason."""
    prober = Prober(encoders)
    probes: dict[tuple[str, int], Probe] = {}  # one for each answer, however often it is asked for
    passed: dict[str, list[str]] = {}
    tokens = 0
    for q in random.Random(0).sample(questions, len(questions)):
        answer = q.context, q.spans[0][0] if q.spans else -1
        probe = "same_answer" if answer in probes else prober.probe(q)
        if isinstance(probe, str):
            passed.setdefault(probe, []).append(q.id)
            continue
        probes[answer] = probe
        tokens += prober.tokens(0, probe.placed("last").context)
        if len(probes) == (size or QUESTIONS) or (size is None and tokens > TOKENS):
            break
    return list(probes.values()), passed


def ask_everywhere(
    reader: torch.nn.Module,
    encoder: Encoder,
    probes: list[Probe],
    precision: str,
    batch_size: int,
    abstain: bool,
) -> list[dict[str, Answer]]:
    """For each probe, the model's answer with the sentence in each place."""
    asked = [{place: probe.placed(place) for place in PLACES} for probe in probes]
    # "As written" is often one of the other three, and is then read only once.
    distinct = {(q.text, q.context): q for places in asked for q in places.values()}
    answers = predict(reader, encoder, list(distinct.values()), precision, batch_size, abstain)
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


def luck_between_places(f1: np.ndarray) -> float:
    """(3, Q) marks -> how far apart the best and the worst place come by luck, 95 times in 100.

    If place does not matter, each question's ups and downs could as well have gone the other way.
    So flip them at random, and look. To take the best and the worst of all three at once keeps the
    risk of a false alarm at 5%, where three separate comparisons would nearly triple it.
    """
    Q = f1.shape[1]
    flips = np.random.default_rng(0).choice([-1, 1], size=(DRAWS, Q))
    means = flips @ (f1 - f1.mean(axis=0)).T / Q  # (DRAWS, 3)
    return float(np.quantile(np.ptp(means, axis=1), 0.95, method="higher"))


def verdict_on(f1: np.ndarray) -> str:
    """(3, Q) marks, with the answer first, in the middle and last -> what they show."""
    first, middle, last = f1.mean(axis=1)
    apart = max(first, middle, last) - min(first, middle, last)
    luck = luck_between_places(f1)
    if f1.shape[1] < 30:
        return "Too few questions to tell: it takes 30, and better 200."
    if apart <= luck + 1e-9:  # a tie stays a tie, however the two were rounded
        return f"No lean is shown, though one of up to {apart + luck:.0f} F1 could be hiding."
    # A model trained on sentence 3 fails at both ends alike, and one trained on both ends fails
    # only between them. Either has no gap between first and last.
    hump = middle - (first + last) / 2
    if abs(hump) > abs(first - last):
        where = f"it does {'best' if hump > 0 else 'worst'} with the answer in the middle"
    else:
        where = f"it looks for answers at the {'start' if first > last else 'end'} of the context"
    # A few points may be no fault of the model: moving a sentence can part a "she" from her name.
    return f"It leans {'heavily' if apart >= 10 else 'a little'} on position: {where}."


def judge(f1: np.ndarray) -> dict[str, Any]:
    """(R, 4, Q) marks -> the F1 in each place, the gap between first and last, and a verdict."""
    first, _, last, _ = f1.swapaxes(0, 1)  # (R, Q) each
    by_run = f1.mean(axis=2)  # (R, 4)
    spread = by_run.std(axis=0, ddof=1).tolist() if len(f1) > 1 else [None] * len(PLACES)
    return {
        "count": f1.shape[2],
        "f1": dict(zip(PLACES, by_run.mean(axis=0).tolist(), strict=True)),
        "spread": dict(zip(PLACES, spread, strict=True)),
        "gap": float(first.mean() - last.mean()),
        "interval": interval(first, last, same_runs=True),
        "verdict": verdict_on(f1[:, :3].mean(axis=0)),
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
        "predicted_sentence": None
        if answer.start is None
        else probe.skipped + sentence_at(starts, answer.start) + 1,
        "f1": 100 * em_and_f1(answer.text, q.answers, q.context)[1],
        "moved": {place: given[place].text for place in PLACES[:3]},
        "context": shown,
    }


# ---- The command ----


@dataclass
class Settings:
    dev: str | None = flag(None, "questions with answers (default: download SQuAD's dev set)")
    run: list[str] | None = flag(None, "run folders, model folders or hub names", nargs="+")
    sample: int | None = flag(None, "questions to probe (default: up to 200)", command.COUNT)
    json: bool = flag(False, "print only the figures, as JSON; plot.py can draw that")
    answers: str | None = flag(None, "write each probed question and its answers to this file")
    batch_size: int = flag(24, "windows read at once", command.COUNT)
    device: str | None = flag(None, command.DEVICE_HELP)
    fp32: bool = flag(False, command.FP32_HELP)

    def __post_init__(self) -> None:
        command.check(self)
        if self.answers and not self.run:
            raise ValueError("--answers needs --run: it lists what a model said")


def audit(s: Settings) -> dict[str, Any]:
    """The three questions in turn. Returns what --json prints."""
    if s.answers:
        writing.check_output(Path(s.answers), r'\A\{"run": .*"predicted_sentence": ', "--answers")
    path = s.dev or downloads.squad("dev")
    questions, notes = read_questions(path)
    result: dict[str, Any] = {"data": audit_data(questions), "notes": notes}
    curable = result["data"].pop("curable")
    if s.run:
        result |= audit_models(s, s.run, questions, notes)
        curable = curable or "It leans" in result["probe"]["verdict"]
    # With several models, the mending has been done. And SQuAD's dev set is not for training.
    if curable and s.dev and len(s.run or []) < 2:
        result["advice"] = audit_output.advice(s.dev, s.run[0] if s.run else "")
        if result["advice"]:
            result["data"]["remedy"] = result["advice"][0]
    return result


def audit_models(s: Settings, names: list[str], questions: list[Question], notes: Notes) -> dict:
    result: dict[str, Any] = {}
    # Every model gets the same probes, or their marks could not be paired.
    device, precision = devices.prepare(s.device, "fp32" if s.fp32 else None, s.batch_size)
    groups = group_by_setting(names)
    models = {run: load_trained(run, device, precision) for runs in groups.values() for run in runs}
    probes, passed = sample_probes(questions, [encoder for _, encoder in models.values()], s.sample)
    notes.add_all(passed)
    if not probes:
        raise ValueError("no question can be probed: see the counts above")
    cut = [probe for probe in probes if probe.cut]
    result["cut"] = {
        "count": len(cut),
        "characters": sum(len(probe.question.context) for probe in cut),
        "characters_kept": sum(len(probe.placed("as written").context) for probe in cut),
    }
    answers = {}
    for run, (reader, encoder) in models.items():
        # A reader that can abstain may do so by position, and must be free to show that.
        abstain = encoder.abstains or may_abstain(encoder, questions)
        answers[run] = ask_everywhere(reader, encoder, probes, precision, s.batch_size, abstain)
    if s.answers:
        lines = [
            for_reading(run, *both)
            for run in models
            for both in zip(probes, answers[run], strict=True)
        ]
        writing.write_text(Path(s.answers), "".join(json.dumps(line) + "\n" for line in lines))

    # One row for each setting. The first is the one that the others are compared with.
    result["settings"] = []
    base = None
    for name, runs in groups.items():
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
