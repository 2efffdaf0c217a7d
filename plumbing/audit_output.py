"""What audit.py prints: its tables, and the commands that mend what it found."""

import re
from itertools import count
from pathlib import Path

from plumbing import models
from plumbing.folders import HELD_OUT
from plumbing.notes import aligned, printable, to_paste, with_spread

VIEWS = {"by_sentence": "sentence", "by_place": "place", "by_place_unmovable": "place, unmovable"}
ADVICE = """To mend that, train with our best remedy. It has a price: on TyDi QA it lost 1 to 2 F1
on questions that lean as the training data does, and gained 11 on others (docs/results.md). A tenth
of the contexts are held out, and the last line compares before and after on those."""


def advice(file: str, model: str) -> list[str]:
    """The commands that train, and that compare. None if train.py cannot take this model."""
    file, model = (re.sub("^-", "./-", name) for name in (file, model))  # or it would be a flag
    out = next(name for n in count(1) if not Path(name := f"runs/mended-{n}").exists())
    line = ["--train", file, "--debias", "lineup", "--out", out]
    if model:
        try:
            source = models.Source(model)
        except ValueError:
            return []
        line += ["--model", model, "--max-length", str(source.own["max_length"])]
        line += ["--hc"] * source.has_hc + ["--context-first"] * source.own.get("context_first", 0)
    compared = ["--dev", f"{out}/{HELD_OUT}", "--run", *filter(None, [model, out])]
    return [to_paste("train", *line), to_paste("audit", *compared)]


def with_interval(value: float, interval: list[float]) -> str:
    return f"{value:+.1f} [{interval[0]:+.1f}, {interval[1]:+.1f}]"


def models_report(settings: list[dict], cut: dict) -> list[str]:
    first, *others = settings
    rows = [["", "runs", *first["probe"]["f1"], "gap, first - last", "changed"]]
    for setting in settings:
        p = setting["probe"]
        f1 = map(with_spread, p["f1"].values(), p["spread"].values())
        last = [with_interval(p["gap"], p["interval"]), f"{p['changed']:.0f}%"]
        rows.append([setting["name"], str(len(setting["runs"])), *f1, *last])
    title = f"F1 on {first['probe']['count']} questions, by where the answer's sentence is put."
    lines = ["", f"{title} [95% interval]", "", *aligned(rows), ""]
    if n := cut["count"]:
        sizes = f"from {cut['characters'] // n:,} characters to {cut['characters_kept'] // n:,}"
        lines.append(f'{n} of these contexts are longer than a window. Even "as written", they')
        lines.append(f"are cut to the answer's sentence and its neighbours: {sizes}.\n")
    if others:
        rows = [[f"against {first['name']}", "F1 as written", "gap"]]
        for s in others:
            differences = [with_interval(*c.values()) for c in s["against_first"].values()]
            rows.append([s["name"], *differences])
        lines += [*aligned(rows), "", "A difference whose interval holds 0 may be noise."]
        lines.append("With one run of a setting, the luck of its seed is not in the interval.\n")
    return lines + [f"{printable(s['name'])}. {s['probe']['verdict']}" for s in settings]


def report(result: dict) -> str:
    lines, data = [], result["data"]
    for key in filter(data.get, VIEWS):
        rows = [[VIEWS[key], f"{data[key]['count']:,} answers", "by chance"]]
        rows += [[k, *(f"{x:.1f}%" for x in row.values())] for k, row in data[key]["bins"].items()]
        lines += [*aligned(rows), ""]
    lines.append(f"The data. {data['verdict']}")
    if data["biased"] and "by_sentence" not in data:
        lines.append("The remedies move sentences, and these contexts have one each, or mark none.")
    if "settings" in result:
        lines += models_report(result["settings"], result["cut"])
    if commands := result.get("advice"):
        lines += ["", ADVICE, *(f"  {command}" for command in commands)]
    elif "advice" in result:
        lines += ["", 'train.py cannot take this model: see "Mend the data" in docs/recipes.md.']
    return "\n".join(lines)
