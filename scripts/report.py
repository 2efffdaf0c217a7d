"""Redraw the docs' tables and picture from docs/results.jsonl and docs/speed.json.

A table lies between `<!-- table: RUNS; TITLE=COLUMN; ... -->` and `<!-- end -->`. RUNS is a regex
for the names of its runs. A COLUMN is "keys/into/a/record:format", or with no format the EM / F1
that is found there, or "paper" for the one in results.md. Only what has been measured gets a row.
"""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from reproduce import GROUPS, ROOT, recorded

# isort: split
import plot
from plumbing.folders import method_name

DOCS = ROOT / "docs"
MODELS = {"base": "BERT-base", "minilm": "MiniLM-L12", "medium": "MiniLM-L6"}
RECORDS = recorded(DOCS / "results.jsonl")
PAGE = (DOCS / "results.md").read_text("utf-8")
PUBLISHED = dict(re.findall(r"\n\| ([^|]+) \| (\S+ / \S+)", PAGE))


def settings(pattern: str) -> dict[tuple[str, str], list[dict]]:
    """(model, method) -> its seeds, for the recorded settings whose names match."""
    found = {}
    for short, model in MODELS.items():
        for setting in (run.split("/")[0] for group in GROUPS.values() for run in group):
            split, method, *changes = setting.removesuffix(",holdout").split(",")
            words = [method_name(method), *[f"on {split}"] * (split != "k1"), *changes]
            name = f"{short}/{setting}"
            runs = [row for key, row in RECORDS.items() if key.startswith(f"{name}/")]
            if runs and re.fullmatch(pattern, name):
                found[model, ", ".join(words)] = runs
    return found


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def cell(runs: list[Any], column: str) -> str:
    """The mean over seeds. EM / F1 also gets F1's standard deviation, and the number of seeds."""
    keys, _, form = column.partition(":")
    for key in filter(None, keys.split("/")):
        runs = [run[key] for run in runs]
    if form:
        return format(statistics.mean(runs), form)
    spread = f" ± {statistics.stdev(r['f1'] for r in runs):.2f} ({len(runs)})" if runs[1:] else ""
    return f"{cell(runs, 'exact_match:.2f')} / {cell(runs, 'f1:.2f')}{spread}"


def speed(row: dict) -> str:
    rows = [[k, f"{a:,.1f}", f"{b:,.1f}", f"{a / b:.2f}"] for k, (a, b) in row["rivals"].items()]
    versions = ", ".join(f"{name} {row['versions'][name]}" for name in ("torch", "transformers"))
    title = f"**{row['hardware']}, {row['precision']}**: `{row['model']}`, {versions}."
    table = markdown(["`transformers`", "Its ms a batch", "Ours", "Our speed over its"], rows)
    facts = "".join(f"- {name}: {value:,.3f}\n" for name, value in row["facts"].items())
    return f"{title}\n\n{table}\n{facts}"


def table(spec: str) -> str:
    if spec == "speed":
        return "\n".join(map(speed, json.loads((DOCS / "speed.json").read_bytes())))
    pattern, *parts = spec.split("; ")
    columns = dict(part.split("=") for part in parts)
    rows = []
    for (model, method), runs in settings(pattern).items():
        paper = PUBLISHED.get(method, "-")
        row = [paper if column == "paper" else cell(runs, column) for column in columns.values()]
        rows.append([model, method, *row])
    return markdown(["Model", "Method", *columns], rows)


def pages() -> dict[Path, str]:
    """Each page as it should read."""
    block = re.compile(r"(<!-- table: (.*?) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    texts = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *DOCS.glob("*.md")]}
    return {page: block.sub(lambda m: f"{m[1]}\n{table(m[2])}\n", t) for page, t in texts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_bytes(text.encode())
    found = settings(r"base/k1,(none|lm|lm\+pg\+hc|lineup)").items()
    shown = {f"{method}: {cell(runs, 'f1:.1f')} in all": runs for (_, method), runs in found}
    lines = {k: plot.mean_and_spread([*map(plot.f1_by_sentence, v)]) for k, v in shown.items()}
    plot.draw(lines, DOCS / "f1-by-sentence.png", "BERT-base, trained on answers in sentence 1")
