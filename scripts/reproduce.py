"""Run named groups of experiments, and add each run's metrics to docs/results.jsonl.

    python scripts/reproduce.py main              BERT-base, the paper's recipe: wants a GPU
    python scripts/reproduce.py main --minilm     that recipe on a narrower model: hours on a CPU
    python scripts/reproduce.py main --small      the 2-layer BERT: fine on a CPU
    python scripts/reproduce.py parts --short     a 12-layer model, briefly: bearable on a CPU
    python scripts/reproduce.py holdout --medium  a 6-layer model, for five times as long

Runs already in the results are skipped, and an interrupted one continues. The groups, in the
order in which they are worth a GPU's time:

    main        the paper's seven rows on k1; then our variants, and unbiased data of k1's size
    seeds       three seeds of lm, lm + PGHC, and our best (so it runs `holdout` first)
    choices     --pg-average, --no-kl-after-prior, --context-first, and PG or HC alone
    splits      k2 to k5: none, lm, lm + PGHC, and our best
    full        the paper's seven rows, trained on all of SQuAD
    sweep       PG's p and alpha, one at a time
    holdout     our variants, scored on training articles that they did not see
    parts       lm + PGHC taken apart, scored on those articles too
    paraphrase  plain, augment, kl and js on 5% of SQuAD, which it translates; needs --corpus
"""

import json
import statistics
import sys
from contextlib import ExitStack
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import data
import evaluate
import paraphrase
import train
from holdout import hold_out, watch_mixin
from plumbing import command, squad
from plumbing.flags import flag
from plumbing.folders import METRICS
from plumbing.questions import read_questions
from plumbing.reading import digest, read_json, read_values
from plumbing.run import deciding
from plumbing.writing import write_json

GROUPS = ["main", "seeds", "choices", "splits", "full", "sweep", "holdout", "parts", "paraphrase"]
HELD_OUT = ["holdout", "parts"]  # these choose between methods, so they never see dev
MINILM = "sentence-transformers/all-MiniLM-L{}-v2"
RECIPES: dict[str, dict[str, Any]] = {
    "base": {},
    "minilm": {"model": MINILM.format(12)},
    "medium": {"model": MINILM.format(6), "lr": 1.5e-4, "warmup": 0.1, "max_steps": 1000},
    "short": {"model": MINILM.format(12), "lr": 1.5e-4, "warmup": 0.1, "max_steps": 200},
    "small": {"model": "google/bert_uncased_L-2_H-128_A-2", "lr": 5e-4, "warmup": 0.1, "epochs": 1},
}
UNBIASED = {"split": "full", "train_fraction": 0.324}  # as many questions as k1 has
PAPER = ["none", "rp", "rp+pg+hc", "bp", "bp+pg+hc", "lm", "lm+pg+hc"]
OURS = ["poe", "move", "move+pg+hc", "lineup"]
KL_FIRST = {"kl_after_prior": False}
READINGS = [{"pg_average": True}, KL_FIRST, {"context_first": True}]
SPLITS = ["k2", "k3", "k4", "k5"]
# What --corpus holds; docs/paraphrase.md says where each comes from.
CORPUS = {
    "original": "dev-original.json.gz",
    "paraphrased": "dev-paraphrased.json.gz",
    "distractor": "dev-addonesent.json.gz",
}


@dataclass
class Settings:
    groups: list[str] = flag(MISSING, "what to run", nargs="+", choices=GROUPS)
    minilm: bool = flag(False, "MiniLM, with 12 layers, in place of BERT-base")
    small: bool = flag(False, "the 2-layer BERT: 1 epoch at 5e-4 with 10%% warm-up")
    short: bool = flag(False, "MiniLM, with 12 layers: 200 steps at 1.5e-4 with 10%% warm-up")
    medium: bool = flag(False, "MiniLM, with 6 layers: the same, but 1,000 steps")
    only: list[str] | None = flag(None, "just these methods, such as lm lm+pg+hc", nargs="+")
    train: str | None = flag(None, "SQuAD's training file (default: download it)")
    dev: str | None = flag(None, "SQuAD's dev file (default: download it)")
    corpus: str = flag("corpus", "the folder of " + ", ".join(CORPUS.values()))
    save_every: int = flag(1000, "steps between checkpoints")
    results: str = flag(str(ROOT / "docs/results.jsonl"), "name a new file to redo recorded runs")

    def recipe(self) -> str:
        chosen = [name for name in RECIPES if getattr(self, name, False)]
        if len(chosen) > 1:
            raise ValueError("give just one of --minilm, --small, --short and --medium")
        return chosen[0] if chosen else "base"


def experiments(group: str, best: str) -> list[tuple[str, dict[str, Any]]]:
    """(method, other settings) for each run of a group. A method reads "lm+pg+hc"."""
    alone = [f"{debias}+{part}" for debias in ("lm", "rp", "bp") for part in ("pg", "hc")]
    sweep: list[dict[str, Any]] = [{"pos_dropout": p} for p in (0.1, 0.3, 0.4, 0.5, 0.6)]
    sweep += [{"alpha": alpha} for alpha in (1.0, 3.0, 4.0, 5.0, 6.0)]
    little = {"split": "full", "train_fraction": 0.05, "epochs": 2}
    changes: list[dict[str, Any]] = [{"seed": 1}, {"pg_average": True}, {"alpha": 0.0}]
    changes += [KL_FIRST, KL_FIRST | {"seed": 1}]
    groups: dict[str, list[tuple[str, dict[str, Any]]]] = {
        "main": [(method, {}) for method in PAPER + OURS] + [("none", UNBIASED)],
        "seeds": [(m, {"seed": seed}) for m in (best, "lm", "lm+pg+hc") for seed in range(3)],
        "choices": [("lm+pg+hc", reading) for reading in READINGS]
        + [(method, {}) for method in alone],
        "splits": [(m, {"split": k}) for m in ("none", "lm", "lm+pg+hc", best) for k in SPLITS],
        "full": [(method, {"split": "full"}) for method in [*PAPER, "none+pg+hc"]],
        "sweep": [("lm+pg+hc", change) for change in sweep],
        "holdout": [(method, {}) for method in OURS]
        + [(method, {"seed": 1}) for method in ("move", "lineup")]
        + [(method, UNBIASED) for method in ("none", "move", "lineup")]
        + [(method, {"split": "k3"}) for method in ("move", "lineup")],
        "parts": [(method, {}) for method in ("lm", "lm+hc", "lm+pg", "lm+pg+hc")]
        + [("lm+pg+hc", change) for change in changes]
        + [("lm+pg", KL_FIRST)],
        "paraphrase": [("none", little)]
        + [("none", little | {"paraphrase_loss": loss}) for loss in ("augment", "kl", "js")],
    }
    return groups[group]


def method_settings(method: str) -> dict[str, Any]:
    """What a method such as "lm+hc" means to train.py."""
    debias, *parts = method.split("+")
    return {"debias": debias, "pg": "pg" in parts, "hc": "hc" in parts}


def run_name(recipe: str, method: str, other: dict[str, Any], holdout: bool = False) -> str:
    """Such as "small/k1,lm+pg+hc,alpha=3.0/seed0": the key of a line in the results."""
    changes = [f"{k}={v}" for k, v in other.items() if k not in ("split", "seed")]
    parts = [other.get("split", "k1"), method, *changes, *["holdout"] * holdout]
    return f"{recipe}/{','.join(parts)}/seed{other.get('seed', 0)}"


def read_results(path: str | Path) -> dict[str, dict]:
    rows = read_values(path, "JSON lines") if Path(path).exists() else []
    if not all(isinstance(row, dict) and {"name", "by_sentence"} <= row.keys() for row in rows):
        raise ValueError(f"{path} is not a file of results: choose another --results")
    return {row["name"]: row for row in rows}


def all_seeds(results: dict[str, dict], name: str) -> list[dict]:
    """The records whose names differ from this one in their seed alone."""
    stem = name.rpartition("/")[0]
    return [row for other, row in results.items() if other.rpartition("/")[0] == stem]


def best_of_ours(results: dict[str, dict], recipe: str) -> str | None:
    """The highest mean F1 on held-out training articles. Dev has no say."""
    runs = {m: all_seeds(results, run_name(recipe, m, {}, holdout=True)) for m in OURS}
    if all(runs.values()):
        return max(OURS, key=lambda method: statistics.mean(run["f1"] for run in runs[method]))
    return None


def translate(s: train.Settings) -> None:
    """Write s.paraphrases for the questions that this run trains on, or finish writing it."""
    questions = read_questions(s.train or squad.download("train"))[0]
    chosen = data.select(questions, s.split, s.train_fraction, s.seed)
    out = Path(str(s.paraphrases))
    out.parent.mkdir(parents=True, exist_ok=True)
    source = out.with_name("questions.json")
    rows = [
        {
            "id": q.id,
            "question": q.text,
            "context": q.context,
            "answers": [{"text": q.answers[0], "answer_start": q.spans[0][0]}],
        }
        for q in chosen
    ]
    write_json(source, {"data": rows})
    paraphrase.back_translate(paraphrase.Settings(str(source), ["de"], str(out)))


def check_current(row: dict, settings: train.Settings, where: str) -> None:
    """A record stands for a run only if it was made with the same settings, from the same files."""
    config = KL_FIRST | row["config"]  # which is all that format 1 knew
    for key, value in deciding(settings).items():
        if key == "paraphrases":  # they are made from the training file
            continue
        if key in ("train", "dev"):
            same = value is None or row["sha256"].get(key) == digest(value)
        else:
            same = config.get(key) == value
        if not same:
            advice = "delete it to run it again, or choose another --results"
            raise ValueError(f"{where} was made with another {key}: {advice}")


def run_group(s: Settings, group: str) -> None:
    recipe = s.recipe()
    best = best_of_ours(read_results(s.results), recipe)
    if best is None and group in ("seeds", "splits") and not s.only:
        run_group(s, "holdout")
        best = best_of_ours(read_results(s.results), recipe)
    corpus = {key: str(Path(s.corpus, name)) for key, name in CORPUS.items()}
    if group == "paraphrase" and (absent := [f for f in corpus.values() if not Path(f).exists()]):
        raise ValueError(f"{absent[0]} is missing: docs/paraphrase.md says where to get it")
    for method, other in experiments(group, best or "not chosen yet"):
        name = run_name(recipe, method, other, holdout=group in HELD_OUT)
        if s.only and method not in s.only:
            continue
        out = Path("runs", Path(s.results).stem, name)
        given = method_settings(method)
        given |= {"train": s.train, "dev": s.dev, "out": str(out)} | RECIPES[recipe]
        if group in HELD_OUT:
            every = 4 if "max_steps" in RECIPES[recipe] else 1  # a brief run is scored briefly
            given |= hold_out(s.train or squad.download("train"), every)
        if "paraphrase_loss" in other:
            given["paraphrases"] = str(Path("runs", Path(s.results).stem, "paraphrases.jsonl"))
        settings = train.Settings(**given | other, save_every=s.save_every)
        if recorded := read_results(s.results).get(name):
            check_current(recorded, settings, f"{name} in {s.results}")
            continue
        if settings.paraphrases:
            translate(settings)
        with ExitStack() as stack:
            mixin = stack.enter_context(watch_mixin()) if group == "parts" else {}
            if not (out / METRICS).exists():
                train.train(settings)
        row = {"name": name} | read_json(out / METRICS) | ({"mixin": mixin} if mixin else {})
        check_current(row, settings, str(out))
        if group == "paraphrase":
            pair = evaluate.Settings(str(out), None, corpus["original"], corpus["paraphrased"])
            row["paraphrase"] = evaluate.evaluate(pair)["paraphrase"]
            scores = evaluate.evaluate(evaluate.Settings(str(out), dev=corpus["distractor"]))
            row["distractor"] = {key: scores[key] for key in ("exact_match", "f1", "count")}
        with open(s.results, "ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
        print(f"{name}\n{evaluate.table(row)}\n", flush=True)


def main(s: Settings) -> None:
    known = {
        method for group in s.groups for best in OURS for method, _ in experiments(group, best)
    }
    for method in s.only or []:
        if method not in known:
            raise ValueError(f"--only {method} is not among {', '.join(sorted(known))}")
    for group in s.groups:
        run_group(s, group)


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
