"""Run named groups of experiments, and add each run's metrics to docs/results.jsonl.

    python scripts/reproduce.py main              BERT-base, the paper's recipe: wants a GPU
    python scripts/reproduce.py main --minilm     the same on a narrower model: hours on a CPU

Runs already in the results are skipped, and an interrupted one continues. docs/results.md says
what each group and model is for.
"""

import json
import random
import sys
from dataclasses import MISSING, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import evaluate
import paraphrase
import train
from plumbing import command, downloads, writing
from plumbing.command import flag
from plumbing.reading import digest, field, read_json, read_values

MINILM = "--model=sentence-transformers/all-MiniLM-L{}-v2"
MODELS = {
    "base": "",
    "minilm": MINILM.format(12),
    "medium": MINILM.format(6) + " --lr=1.5e-4 --warmup=0.1",
}
PAPER = ["none", "rp", "rp+pg+hc", "bp", "bp+pg+hc", "lm", "lm+pg+hc"]
OTHERS = [name for name in train.REMEDIES if name not in PAPER]
HEADLINE = ["lm+pg+hc", "lm", "lineup", "none"]
READINGS = ["pg_average=True", "kl_after_prior=False", "context_first=True"]
BRIEF, UNBIASED = "epochs=1,lr=0.00015,warmup=0.1", "full,none,train_fraction=0.324"
REWORDED = ["", ",paraphrase_loss=augment", ",paraphrase_loss=js,paraphrase_supervised=True"]
IDEAS = ["frozen", "dropout", "rivals"]  # of the fast recipe: undo one, to see what it brought
FAST = ["fast", "fast,batch_size=12", *[f"fast-but-{idea}" for idea in IDEAS]]
for idea in IDEAS:
    undone = {idea: getattr(train.Recipe(), idea)}
    train.RECIPES[f"fast-but-{idea}"] = train.RECIPES["fast"]._replace(**undone)
# A run is "split,method,other settings", and then "/seed1" unless its seed is 0. Those that end in
# "holdout" choose between methods, so they are scored on training articles and never see dev.
GROUPS = {
    "main": [f"k1,{m}" for m in PAPER + OTHERS] + [UNBIASED],
    "seeds": [f"k1,{m}/seed{n}" for m in HEADLINE for n in range(3)],
    "speedrun": [f"k1,lineup,recipe={r}/seed{n}" for r in ("fast", "best") for n in range(3)],
    "holdout": [f"k1,lineup,recipe={r},train_fraction=0.4,holdout" for r in FAST],
    "choices": [f"k1,lm+pg+hc,{reading}" for reading in READINGS]
    + [f"k1,{m}+{part}" for m in ("lm", "rp", "bp") for part in ("pg", "hc")],
    "splits": [f"k{k},{m}" for m in [*HEADLINE, "lineup,recipe=fast"] for k in "2345"],
    "later": [f"{run},{BRIEF}" for run in ("k4,lm", "k4,lineup", "k5,lineup")]
    + [f"full,none,train_fraction=0.119,{BRIEF}"],
    "full": [f"full,{m}" for m in [*PAPER, "none+pg+hc"]],
    "sweep": [f"k1,lm+pg+hc,pos_dropout=0.{n}" for n in "13456"]
    + [f"k1,lm+pg+hc,alpha={n}.0" for n in "13456"],
    "paraphrase": [f"full,none,train_fraction=0.05{x}/seed{n}" for x in REWORDED for n in "01"],
}
# What --corpus holds; docs/paraphrase.md says where each comes from.
CORPUS = ["dev-original.json.gz", "dev-paraphrased.json.gz", "dev-addonesent.json.gz"]


@dataclass
class Settings:
    groups: list[str] = flag(MISSING, "what to run", nargs="+", choices=list(GROUPS))
    minilm: bool = flag(False, MODELS["minilm"])
    medium: bool = flag(False, MODELS["medium"])
    only: list[str] | None = flag(None, "just these methods, such as lm lm+pg+hc", nargs="+")
    train: str | None = flag(None, "SQuAD's training file (default: download it)")
    dev: str | None = flag(None, "SQuAD's dev file (default: download it)")
    corpus: str = flag("corpus", "the folder of " + ", ".join(CORPUS))
    save_every: int = flag(1000, "steps between checkpoints")
    results: str = flag(str(ROOT / "docs/results.jsonl"), "name a new file to redo recorded runs")


def as_flag(change: str) -> str:
    """From "pg_average=True" to "--pg-average", and from "alpha=3" to "--alpha=3"."""
    key, value = change.replace("_", "-").split("=")
    return {"True": f"--{key}", "False": f"--no-{key}"}.get(value, f"--{key}={value}")


def hold_out(path: str | Path) -> list[str]:
    """Flags that train on nine tenths of the articles, and score the rest."""
    articles = field(read_values(path, "SQuAD JSON")[0], "data", str(path), list)
    random.Random(0).shuffle(articles)
    cut = max(len(articles) // 10, 1)
    stem = f"runs/holdout-{digest(path)[:8]}"
    for name, part in ("train", articles[cut:]), ("held", articles[:cut]):
        if not (file := Path(f"{stem}-{name}.json")).exists():
            writing.write_json(file, {"data": part})
    return [f"--train={stem}-train.json", f"--dev={stem}-held.json"]


def settings_of(name: str, s: Settings) -> train.Settings:
    """What a name such as "base/k1,lm+pg+hc,alpha=3.0/seed0" means to train.py."""
    model, setting, seed = name.split("/")
    split, method, *changes = setting.removesuffix(",holdout").split(",")
    debias, *parts = method.split("+")
    folder = Path("runs", Path(s.results).stem)
    changes += [f"split={split}", f"debias={debias}", f"seed={seed[4:]}"]
    changes += [f"{part}={part in parts}" for part in ("pg", "hc")] + [f"save_every={s.save_every}"]
    line = [*MODELS[model].split(), *map(as_flag, changes), f"--out={folder / name}"]
    line += [f"--{key}={file}" for key, file in (("train", s.train), ("dev", s.dev)) if file]
    if setting.endswith("holdout"):
        line += hold_out(s.train or downloads.squad("train"))
    elif s.train and not s.dev:
        line.append(f"--dev={downloads.squad('dev')}")
    if "paraphrase_loss" in setting:
        line.append(f"--paraphrases={folder / f'paraphrases-{seed}.jsonl'}")
    return command.parse(train.Settings, "", line)


def run(settings: train.Settings, corpus: list[str]) -> dict:
    """Its metrics; and with a corpus, how it fares on paraphrases and on distractors."""
    out = str(settings.out)
    if not Path(out, "metrics.json").exists():
        if settings.paraphrases:
            wanted = paraphrase.Settings("", ["de"], settings.paraphrases)
            paraphrase.back_translate(wanted, train.read_inputs(settings).questions)
        (paraphrase.train_reworded if settings.paraphrases else train.train)(settings)
    row = read_json(Path(out, "metrics.json"))
    if corpus:
        pair = evaluate.Settings([out], dev=corpus[0], paraphrased=corpus[1])
        row["paraphrase"] = paraphrase.evaluate_reworded(pair)["paraphrase"]
        row["distractor"] = evaluate.evaluate(evaluate.Settings([out], dev=corpus[2]))
    return row


def agrees(row: dict, settings: train.Settings, key: str) -> bool:
    """A record stands for a run only if it has the same settings, and is from the same files."""
    value = getattr(settings, key)
    if key in ("train", "dev"):
        return value is None or row["sha256"][key] == digest(value)
    return key == "paraphrases" or row["config"].get(key, False) == value


def recorded(path: str | Path) -> dict[str, dict]:
    writing.check_output(Path(path), r'\A\{"name": .*"by_sentence"', "--results")
    return {row["name"]: row for row in read_values(path, "results")} if Path(path).exists() else {}


def main(s: Settings) -> None:
    if s.minilm and s.medium:
        raise ValueError("give just one of --minilm and --medium")
    model = "minilm" if s.minilm else "medium" if s.medium else "base"
    runs = {run: run.split("/")[0].split(",")[1] for group in s.groups for run in GROUPS[group]}
    if unknown := set(s.only or []) - (known := set(runs.values())):
        raise ValueError(f"--only {min(unknown)} is not among {', '.join(sorted(known))}")
    for each in [run for run, method in runs.items() if method in (s.only or [method])]:
        name = f"{model}/{each}" if "/" in each else f"{model}/{each}/seed0"
        corpus = [str(Path(s.corpus, file)) for file in CORPUS if each in GROUPS["paraphrase"]]
        if absent := [file for file in corpus if not Path(file).exists()]:
            raise ValueError(f"{absent[0]} is missing: docs/paraphrase.md says where to get it")
        settings, old = settings_of(name, s), recorded(s.results).get(name)
        row = old or {"name": name} | run(settings, corpus)
        if differ := [key for key in settings.deciding() if not agrees(row, settings, key)]:
            advice = "delete its record and its folder, or choose another --results"
            raise ValueError(f"{name} was made with another {differ[0]}: {advice}")
        if not old:
            with open(s.results, "ab") as file:
                file.write(json.dumps(row).encode() + b"\n")
            print(f"{name}\n{evaluate.table(row)}\n", flush=True)


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
