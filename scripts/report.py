"""Redraw the docs' tables and pictures from docs/results.jsonl and docs/speed.json.

A table goes between `<!-- table: name -->` and `<!-- end -->`. The text around it is left alone.
Only what has been measured gets a row. The published figures are read from docs/results.md.
"""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from reproduce import GROUPS, LITTLE, ROOT, UNBIASED, as_flag, recorded

# isort: split
import plot
from plumbing.folders import method_name

DOCS = ROOT / "docs"
MODELS = {
    "base": "BERT-base",
    "minilm": "MiniLM-L12",
    "medium": "MiniLM-L6",
    "short": "MiniLM-L12, briefly",
    "small": "2-layer BERT",
}
HEADLINE = ["none", "lm", "lm+pg+hc", "move", "lineup"]
# A column is "keys/into/a/record:format". With no format, it is the EM / F1 that is found there.
BY_SENTENCE = {
    "EM / F1": "",
    "F1, sentence 1": "by_sentence/1/f1:.1f",
    "F1, later": "after_first/f1:.1f",
    "Predictions in 1, %": "by_sentence/1/predicted_share:.0f",
}
ACCURACY = {side.title(): f"paraphrase/{side}" for side in ("original", "paraphrased")}
STABILITY = {
    "Changed, %": "paraphrase/changed:.1f",
    "KL": "paraphrase/kl:.3f",
    "JS": "paraphrase/js:.3f",
    "Wasserstein": "paraphrase/wasserstein:.2f",
    "Confidence, original": "paraphrase/original/confidence:.3f",
    "paraphrased": "paraphrase/paraphrased/confidence:.3f",
}
TABLES = {
    "dev": (["main", "choices", "splits", "full", "sweep"], BY_SENTENCE),
    "holdout": (["holdout"], BY_SENTENCE),
    "parts": (["parts"], BY_SENTENCE),
    "paraphrase": (["paraphrase"], {"Dev": "", **ACCURACY, "Distractor": "distractor"}),
    "stability": (["paraphrase"], STABILITY),
}
RECORDS = recorded(DOCS / "results.jsonl")


def seeds(recipe: str, setting: str) -> list[dict]:
    return [row for name, row in RECORDS.items() if name.startswith(f"{recipe}/{setting}/")]


def published(method: str) -> list[str]:
    """Its cells in the table of published figures."""
    table = (DOCS / "results.md").read_text("utf-8").split("## Published")[1].split("##")[0]
    row = re.search(rf"^\| {re.escape(method_name(method))} \| (.*) \|$", table, re.MULTILINE)
    return row[1].split(" | ") if row else ["-", "nan", "nan"]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def label(setting: str) -> str:
    """The name that a run prints, and then what sets it apart, in the words of its flags."""
    if setting.startswith(LITTLE):
        return setting.partition("paraphrase_loss=")[2] or "none"
    split, method, *changes = setting.removesuffix(",holdout").split(",")
    if UNBIASED in changes:
        return f"{method_name(method)} on unbiased data"
    flags = [f"`{as_flag(change)}`" for change in changes]
    return " ".join([method_name(method), *[f"on {split}"] * (split != "k1"), *flags])


def cell(runs: list[Any], column: str = "") -> str:
    """The mean over seeds. EM / F1 also gets F1's standard deviation, and the number of seeds."""
    keys, _, form = column.partition(":")
    for key in filter(None, keys.split("/")):
        runs = [run[key] for run in runs]
    if form or not runs:
        return format(statistics.mean(runs), form) if runs else "-"
    spread = f" ± {statistics.stdev(r['f1'] for r in runs):.2f} ({len(runs)})" if runs[1:] else ""
    return f"{cell(runs, 'exact_match:.2f')} / {cell(runs, 'f1:.2f')}{spread}"


def speed(row: dict) -> str:
    rows = [[k, f"{a:,.1f}", f"{b:,.1f}", f"{a / b:.2f}"] for k, (a, b) in row["rivals"].items()]
    versions = ", ".join(f"{name} {row['versions'][name]}" for name in ("torch", "transformers"))
    return (
        f"**{row['hardware']}, {row['precision']}**: `{row['model']}`, {versions}, the mean of "
        f"{row['steps']} steps on batches that are {row['padding']:.0%} padding.\n\n"
        + markdown(["`transformers`", "Its ms a batch", "Ours", "Our speed over its"], rows)
        + f"\nA plain step needs {row['plain_tflop']:.2f} TFLOP and reaches "
        f"{row['matrix_share']:.0%} of the matrix rate, {row['matrix_tflops']:.2f} TFLOP/s.\n"
        f"An lm + PGHC step takes {row['pghc_ms']:,.1f} ms, and peaks at {row['pghc_gb']:.1f} GB.\n"
    )


def table(name: str) -> str:
    if name == "speed":
        return "\n".join(map(speed, json.loads((DOCS / "speed.json").read_bytes())))
    if name == "headline":  # a column for each model that has been scored on dev
        recipes = [r for r in MODELS if any(seeds(r, f"k1,{m}") for m in HEADLINE)]
        header = [f"{MODELS[recipe]}, measured here" for recipe in recipes]
        cells = {m: [cell(seeds(recipe, f"k1,{m}")) for recipe in recipes] for m in HEADLINE}
        rows = [[method_name(m), *cells[m], published(m)[0]] for m in HEADLINE]
        return markdown(["Method", *header, "BERT-base, published"], rows)
    groups, columns = TABLES[name]
    settings = dict.fromkeys(run.split("/")[0] for group in groups for run in GROUPS[group])
    found = [(MODELS[r], label(s), runs) for r in MODELS for s in settings if (runs := seeds(r, s))]
    rows = [[*names, *(cell(runs, c) for c in columns.values())] for *names, runs in found]
    return markdown(["Model", "Method", *columns], rows)


def pages() -> dict[Path, str]:
    """Each page as it should read."""
    block = re.compile(r"(<!-- table: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    texts = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *DOCS.glob("*.md")]}
    return {page: block.sub(lambda m: f"{m[1]}\n{table(m[2])}\n", t) for page, t in texts.items()}


def draw(file: str, settings: dict[str, str], title: str, heat_map: bool = False) -> None:
    """F1 by sentence, on the largest model that has two or more of these settings."""
    recipe = next(r for r in MODELS if sum(bool(seeds(r, s)) for s in settings.values()) > 1)
    f1 = {name: list(map(plot.f1_by_sentence, seeds(recipe, s))) for name, s in settings.items()}
    # A line of NaN is not drawn, but the others keep their colours.
    lines = {
        k: plot.mean_and_spread(v or [[math.nan] * 5]) for k, v in f1.items() if v or not heat_map
    }
    plot.draw(lines, DOCS / file, f"Measured here: {MODELS[recipe]},\n{title}", heat_map)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_bytes(text.encode())
    on_k1 = "trained only on answers in sentence 1"
    f1 = {
        method_name(m): plot.mean_and_spread([[*map(float, published(m)[1:3])]]) for m in HEADLINE
    }
    plot.draw(f1, DOCS / "published.png", f"Published: BERT-base,\n{on_k1}", ticks=["1", "later"])
    draw("f1-by-sentence.png", {method_name(m): f"k1,{m}" for m in HEADLINE}, on_k1)
    draw(
        "heat-map.png", {f"trained on k{k}": f"k{k},none" for k in "12345"}, "with no remedy", True
    )
