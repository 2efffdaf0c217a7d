"""Candidate remedies, added to train.REMEDIES, and scored on held-out training articles.

    python scripts/candidates.py small|short|medium TRAIN_FILE RESULTS_FILE move,near3,poe+hc:seed=1

A candidate is a value of --debias, or a list of these words; then +pg or +hc; then settings:

    move, shuffle   place the answer's sentence at random, or all sentences
    nearN           add N sentences that answer questions on nearby paragraphs
    hardN           add N such sentences that share rare words with the question
    only, half      drop the paragraph's other sentences: always, or half of the time
    lm, poe, boost  mix in a prior that follows the sentences; boost adds 1 to their logits
"""

import json
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from holdout import hold_out, watch_mixin
from reproduce import RECIPES

import pghc
import train
from data import Passage, TrainingSet, Window

MIXES: dict[str, Callable] = {
    "lm": pghc.learned_mixin,
    "poe": pghc.product_of_experts,
    "boost": pghc.bias_product,
}


class Arranged(Passage):
    origin: np.ndarray  # each token's sentence in the paragraph that it came from

    def sentence(self, tokens: Any) -> np.ndarray:
        return self.origin[tokens]


def rearranger(words: list[str], training: TrainingSet) -> Callable:
    pool: dict[tuple[int, int], tuple[np.ndarray, int, int]] = {}
    number: dict[int, int] = {}
    for e in training.examples:
        p = e.passage
        assert e.answer
        k = int(p.sentence(e.answer)[0])
        n = number.setdefault(id(p), len(number))
        pool[n, k] = p.ids[p.bounds[k] : p.bounds[k + 1]], k, n
    spare = list(pool.values())
    owner = np.array([n for _, _, n in spare])
    size = np.array([len(ids) for ids, _, _ in spare])
    lists = defaultdict(list)
    for i, (ids, _, _) in enumerate(spare):
        for token in set(ids.tolist()):
            lists[token].append(i)
    postings = {t: np.array(found) for t, found in lists.items() if len(found) < len(spare) / 20}
    near, hard = (sum(int(w[4:]) for w in words if w[:4] == kind) for kind in ("near", "hard"))

    def rearrange(window: Window) -> Window:
        e = window.example
        p, rng = e.passage, random.Random(int(torch.randint(2**31, ())))
        assert e.answer
        first, last = p.sentence(e.answer)
        own = [(ids, k) for k, ids in enumerate(np.split(p.ids, p.bounds[1:-1]))]
        answer = np.concatenate([ids for ids, _ in own[first : last + 1]]), int(first)
        others, inside = own[:first] + own[last + 1 :], np.array(e.answer) - p.bounds[first]
        whole = borrow = window.start == 0 and window.stop == len(p.ids)
        if "half" in words:
            borrow = whole and rng.random() < 0.5
        if borrow and ("only" in words or "half" in words):
            others = []
        if "shuffle" in words:
            rng.shuffle(others)
        choices: list[int] = []
        if near:
            at = int(owner.searchsorted(number[id(p)]))
            choices = list(range(max(at - 10, 0), min(at + 11, len(spare))))
        if hard:
            score = np.zeros(len(spare))
            for token in set(e.question) & postings.keys():
                score[postings[token]] += np.log(len(spare) / len(postings[token]))
            top = np.flatnonzero(score)
            choices = top[np.argsort(-score[top] / size[top] ** 0.5)[:10]].tolist()
        truth = set(p.ids[e.answer[0] : e.answer[1] + 1].tolist())
        choices = [
            i for i in choices if owner[i] != number[id(p)] and not truth <= {*spare[i][0].tolist()}
        ]
        room = training.encoder.max_length - 3 - len(e.question) - len(answer[0])
        room -= sum(len(ids) for ids, _ in others)
        for i in rng.sample(choices, min(near + hard, len(choices))) if borrow else []:
            if len(spare[i][0]) <= room:
                room -= len(spare[i][0])
                others.insert(rng.randrange(len(others) + 1), spare[i][:2])
        gap = rng.randrange(len(others) + 1)
        others.insert(gap, answer)
        bounds = np.cumsum([0] + [len(ids) for ids, _ in others])
        new = Arranged(np.concatenate([ids for ids, _ in others]), p.offsets, bounds)
        new.origin = np.repeat([k for _, k in others], np.diff(bounds))
        e = e._replace(passage=new, answer=tuple(inside + bounds[gap]))
        return Window(e, window.start, len(new.ids) if whole else window.stop)

    return rearrange


def run(recipe: str, candidate: str, path: str) -> dict:
    method, *changes = candidate.split(":")
    other = {k: eval(v) for k, v in (change.split("=") for change in changes)}
    debias, *parts = method.split("+")
    fit = train.fit
    if debias not in train.REMEDIES:
        words = debias.split(",")
        remedy = train.REMEDIES[debias] = train.Remedy(debias, mix=MIXES.get(words[-1]))

        def fit_rearranged(s: Any, run: Any, trainer: Any, training: TrainingSet) -> None:
            train.REMEDIES[debias] = remedy._replace(rewrite=rearranger(words, training))
            fit(s, run, trainer, training)

        train.fit = fit_rearranged  # type: ignore
    named = [f"{k}={v}" for k, v in other.items() if k not in ("split", "seed")]
    name = ",".join([other.get("split", "k1"), method, *named, "holdout"])
    name = f"{recipe}/{name}/seed{other.get('seed', 0)}"
    given: dict[str, Any] = {"debias": debias, "pg": "pg" in parts, "hc": "hc" in parts}
    given |= {"out": f"runs/results/{name}", "save_every": 100} | RECIPES[recipe]
    given |= hold_out(path, 1 if recipe == "small" else 4)
    with watch_mixin() as mixin:
        row = {"name": name} | train.train(train.Settings(**given | other))
    return row | ({"mixin": mixin} if mixin else {})


if __name__ == "__main__":
    line = json.dumps(run(sys.argv[1], sys.argv[4], sys.argv[2]))
    with open(sys.argv[3], "a") as file:
        print(line, file=file)
