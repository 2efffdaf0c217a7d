"""Redraw the docs' tables and pictures from docs/results.jsonl and docs/speed.json.

    python scripts/report.py

A table goes between `<!-- table: name -->` and `<!-- end -->`. The text around it is left alone.
Only what has been measured gets a row.
"""

import json
import math
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import plot
from data import BUCKETS
from plumbing.names import method_name
from reproduce import (
    HELD_OUT,
    OURS,
    SPLITS,
    UNBIASED,
    all_seeds,
    experiments,
    method_settings,
    read_results,
    run_name,
)

DOCS = ROOT / "docs"
MODELS = {
    "base": "BERT-base",
    "minilm": "MiniLM-L12",
    "medium": "MiniLM-L6",
    "short": "MiniLM-L12, briefly",
    "small": "2-layer BERT",
}
HEADLINE = ["none", "lm", "lm+pg+hc", "move", "lineup"]

# Published EM / F1 of BERT-base on all of dev, from the PLM-PGHC paper: trained on k1, and on all.
PUBLISHED = {
    "none": ("31.21 / 37.51", "81.07 / 88.46"),
    "none+pg+hc": ("-", "81.36 / 88.63"),
    "rp": ("41.73 / 49.65", "78.24 / 86.42"),
    "rp+pg": ("45.29 / 53.65", "-"),
    "rp+hc": ("42.81 / 50.87", "-"),
    "rp+pg+hc": ("46.31 / 54.90", "78.23 / 86.68"),
    "bp": ("34.45 / 40.88", "81.23 / 88.55"),
    "bp+pg": ("38.59 / 45.48", "-"),
    "bp+hc": ("34.93 / 41.34", "-"),
    "bp+pg+hc": ("39.51 / 46.82", "81.50 / 88.61"),
    "lm": ("72.36 / 80.97", "80.92 / 88.37"),
    "lm+pg": ("73.03 / 81.71", "-"),
    "lm+hc": ("72.84 / 81.32", "-"),
    "lm+pg+hc": ("73.37 / 81.78", "81.39 / 88.71"),
}
# Its F1 after training on k1, on the questions answered in sentence 1, and on the rest.
PUBLISHED_BY_SENTENCE = {
    "none": [86.62, 11.74],
    "rp": [83.68, 31.80],
    "rp+pg+hc": [82.84, 40.25],
    "bp": [86.64, 16.87],
    "bp+pg+hc": [84.51, 25.52],
    "lm": [84.59, 79.07],
    "lm+pg+hc": [85.74, 79.65],
}

Runs = list[dict]  # the seeds of one setting
Columns = dict[str, Callable[[Runs], str]]
Lines = dict[str, plot.Line]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def label(method: str, other: dict[str, Any] | None = None) -> str:
    """The name that a run prints, and then what sets it apart, in the words of its flags."""
    words = [method_name(**method_settings(method))]
    if other and UNBIASED.items() <= other.items():
        return f"{words[0]} on unbiased data"
    for key, value in (other or {}).items():
        if key == "split":
            words.append(f"on {value}")
        elif key != "seed":
            name = "no-" * (value is False) + key.replace("_", "-")
            words.append(f"`--{name}`" if isinstance(value, bool) else f"`--{name} {value:g}`")
    return " ".join(words)


class Results:
    def __init__(self, path: Path):
        self.rows = read_results(path)

    def seeds(self, recipe: str, method: str, other: dict, holdout: bool = False) -> Runs:
        return all_seeds(self.rows, run_name(recipe, method, other, holdout))


def mean(runs: Runs, *keys: str, digits: int = 1) -> str:
    """The mean over seeds of run[keys[0]][keys[1]]..."""
    values: list[Any] = runs
    for key in keys:
        values = [value[key] for value in values if key in value]
    return f"{statistics.mean(values):.{digits}f}" if values else "-"


def scores(runs: Runs, *keys: str) -> str:
    return " / ".join(mean(runs, *keys, key, digits=2) for key in ("exact_match", "f1"))


def spread(runs: Runs) -> str:
    """EM / F1; with several seeds, also F1's standard deviation and their number."""
    if len(runs) < 2:
        return scores(runs) if runs else "-"
    return f"{scores(runs)} ± {statistics.stdev(run['f1'] for run in runs):.2f} ({len(runs)})"


BY_SENTENCE: Columns = {
    "EM / F1": spread,
    "F1, sentence 1": lambda runs: mean(runs, "by_sentence", "1", "f1"),
    "F1, later": lambda runs: mean(runs, "after_first", "f1"),
    "Predictions in 1": lambda runs: (
        mean(runs, "by_sentence", "1", "predicted_share", digits=0) + "%"
    ),
}


def headline(r: Results) -> str:
    """A column for each model that has been scored on dev."""
    recipes = [recipe for recipe in MODELS if any(r.seeds(recipe, m, {}) for m in HEADLINE)]
    rows = []
    for method in HEADLINE:
        cells = [spread(r.seeds(recipe, method, {})) for recipe in recipes]
        rows.append([label(method), *cells, PUBLISHED.get(method, "-")[0]])
    header = [f"{MODELS[recipe]}, measured here" for recipe in recipes]
    return markdown(["Method", *header, "BERT-base, published"], rows)


def published() -> str:
    rows = []
    for method, (on_k1, on_all) in PUBLISHED.items():
        parts = [f"{f1:.2f}" for f1 in PUBLISHED_BY_SENTENCE.get(method, [])] or ["-", "-"]
        rows.append([label(method), on_k1, *parts, on_all])
    header = ["Method", "Trained on k1", "F1, sentence 1", "F1, later", "Trained on all of SQuAD"]
    return markdown(header, rows)


def measured(r: Results, groups: list[str], columns: Columns) -> str:
    """A row for each setting of these groups that has been run."""
    rows = {}
    for recipe, model in MODELS.items():
        for group in groups:
            for method, other in (run for best in OURS for run in experiments(group, best)):
                name = (
                    label(method, other)
                    if group != "paraphrase"
                    else other.get("paraphrase_loss", "none")
                )
                if runs := r.seeds(recipe, method, other, group in HELD_OUT):
                    rows[model, name] = [model, name, *(cell(runs) for cell in columns.values())]
    return markdown(["Model", "Method", *columns], list(rows.values()))


def speed(row: dict) -> str:
    rivals = {
        "peer_sdpa": "Training: transformers",
        "peer_eager": "Training: transformers, eager attention",
        "peer_compiled": "Training: transformers, compiled",
        "peer_graphs": "Training: transformers, compiled, CUDA graphs",
        "score_peer_sdpa": "Scoring: transformers",
        "score_peer_compiled": "Scoring: transformers, compiled",
    }

    def gb(key: str) -> str:
        return f"{row[f'{key}_gb']:.1f}" if row[f"{key}_gb"] else "unknown"

    rows = [
        [name, f"{r['ms']:,.1f}", f"{r['ours_ms']:,.1f}", f"{r['ms'] / r['ours_ms']:.2f}"]
        for key, name in rivals.items()
        if (r := row.get(key))
    ]
    rows += [[name, "failed", "-", "-"] for key, name in rivals.items() if f"{key}_failed" in row]
    versions = ", ".join(f"{name} {row['versions'][name]}" for name in ("torch", "transformers"))
    return (
        f"**{row['hardware']}, {row['precision']}**: `{row['model']}`, {versions}, the mean of "
        f"{row['steps']} steps on batches that are {row['padding']:.0%} padding.\n\n"
        + markdown(["Rival", "Its ms a batch", "Ours", "Our speed over its"], rows)
        + f"\nA plain step needs {row['plain_tflop']:.2f} TFLOP and reaches "
        f"{row['matrix_share']:.0%} of the measured matrix rate, {row['matrix_tflops']} TFLOP/s.\n"
        f"An lm + PGHC step takes {row['pghc_ms']:,.1f} ms, and peaks at {gb('pghc')} GB.\n"
        f"Reading, bucketing and tokenizing SQuAD's training set takes {row['data_s']:.1f} s and "
        f"{gb('data')} GB;\nten times as much takes {row['data_x10_s']:.1f} s and "
        f"{gb('data_x10')} GB.\n"
    )


def tables(r: Results) -> dict[str, str]:
    p = "paraphrase"
    accuracy: Columns = {
        "Dev": spread,
        "Original": lambda runs: scores(runs, p, "original"),
        "Paraphrased": lambda runs: scores(runs, p, "paraphrased"),
        "Distractor": lambda runs: scores(runs, "distractor"),
    }
    stability: Columns = {
        "Changed, %": lambda runs: mean(runs, p, "changed"),
        "KL": lambda runs: mean(runs, p, "kl", digits=3),
        "JS": lambda runs: mean(runs, p, "js", digits=3),
        "Wasserstein": lambda runs: mean(runs, p, "wasserstein", digits=2),
        "Confidence, original": lambda runs: mean(runs, p, "original", "confidence", digits=3),
        "paraphrased": lambda runs: mean(runs, p, "paraphrased", "confidence", digits=3),
    }
    inside: Columns = {
        "Gate": lambda runs: mean(runs, "mixin", "gate"),
        "Own mass": lambda runs: mean(runs, "mixin", "own_mass", digits=2),
    }
    return {
        "headline": headline(r),
        "published": published(),
        "dev": measured(r, ["main", "choices", "splits", "full", "sweep"], BY_SENTENCE),
        "holdout": measured(r, ["holdout"], BY_SENTENCE),
        "parts": measured(r, ["parts"], BY_SENTENCE | inside),
        "paraphrase": measured(r, [p], accuracy),
        "stability": measured(r, [p], stability),
        "speed": "\n".join(map(speed, json.loads((DOCS / "speed.json").read_bytes()))),
    }


def pages(r: Results) -> dict[Path, str]:
    """Each page as it should read."""
    drawn = tables(r)
    block = re.compile(r"(<!-- table: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    return {
        page: block.sub(lambda m: f"{m[1]}\n{drawn[m[2]]}\n", page.read_text("utf-8"))
        for page in [ROOT / "README.md", *DOCS.glob("*.md")]
    }


def largest_model(r: Results, wanted: dict[str, tuple[str, dict]]) -> tuple[str, Lines]:
    """The largest model that has two or more of the wanted runs, and their F1 by sentence."""
    for recipe, model in MODELS.items():
        lines = {
            name: plot.mean_and_spread([plot.f1_by_sentence(run) for run in runs])
            for name, setting in wanted.items()
            if (runs := r.seeds(recipe, *setting))
        }
        if len(lines) > 1:
            return model, lines
    raise ValueError(f"no model has runs of two of these: {', '.join(wanted)}")


def draw_methods(lines: Lines, file: str, source: str, ticks: list[str]) -> None:
    """A missing method gets a line of NaN. It is not drawn, but the others keep their colours."""
    blank = plot.mean_and_spread([[math.nan] * len(ticks)])
    named = {label(method): lines.get(method, blank) for method in HEADLINE}
    plot.draw(named, DOCS / file, f"{source},\ntrained only on answers in sentence 1", ticks=ticks)


def pictures(r: Results) -> None:
    # The paper tells sentence 1 from the rest, and no finer.
    lines = {method: plot.mean_and_spread([f1]) for method, f1 in PUBLISHED_BY_SENTENCE.items()}
    draw_methods(lines, "published.png", "Published: BERT-base", ["1", "later"])

    model, lines = largest_model(r, {method: (method, {}) for method in HEADLINE})
    draw_methods(lines, "f1-by-sentence.png", f"Measured here: {model}", BUCKETS)

    splits = {f"trained on {k}": ("none", {"split": k}) for k in ["k1", *SPLITS]}
    model, lines = largest_model(r, splits)
    title = f"Measured here: {model},\nwith no remedy"
    plot.draw(lines, DOCS / "heat-map.png", title, heat_map=True)


if __name__ == "__main__":
    results = Results(DOCS / "results.jsonl")
    for page, text in pages(results).items():
        page.write_bytes(text.encode())
    pictures(results)
