"""What audit.py prints."""

from pathlib import Path

from plumbing.notes import printable, to_paste

VIEWS = {
    "by_sentence": "answer in sentence",
    "by_place": "place in the context",
    "by_place_unmovable": "place, in one sentence",
}


def remedy(path: str | Path) -> str:
    return to_paste("train", "--debias", "move", "--train", path)


def data_report(data: dict) -> list[str]:
    lines = []
    for key, title in VIEWS.items():
        if key in data:
            lines.append(f"{title:<22}answers   by chance   ({data[key]['count']:,} answers)")
            for name, row in data[key]["bins"].items():
                lines.append(f"{name:<22}{row['share']:>6.1f}%{row['chance']:>11.1f}%")
            lines.append("")
    lines.append(f"The data. {data['verdict']}")
    if "remedy" in data:
        lines += ["A model trained on it can cheat. To prevent that:", f"  {data['remedy']}"]
    elif data["biased"]:
        lines.append("The remedies move sentences, and these contexts have one each, or mark none.")
    return lines


def with_interval(value: float, interval: list[float]) -> str:
    return f"{value:+.1f} [{interval[0]:+.1f}, {interval[1]:+.1f}]"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def models_report(settings: list[dict], cut: dict) -> list[str]:
    first, *others = settings
    rows = [["", "runs", *first["probe"]["f1"], "gap, first - last", "changed"]]
    for setting in settings:
        p = setting["probe"]
        spread = [f" +- {sd:.1f}" if sd is not None else "" for sd in p["spread"].values()]
        f1 = [f"{mean:.1f}{sd}" for mean, sd in zip(p["f1"].values(), spread, strict=True)]
        last = [with_interval(p["gap"], p["interval"]), f"{p['changed']:.0f}%"]
        rows.append([printable(setting["name"]), str(len(setting["runs"])), *f1, *last])
    count = first["probe"]["count"]
    lines = [f"F1 on {count} questions, by where the answer's sentence is put. [95% interval]", ""]
    lines += [*aligned(rows), ""]
    if n := cut["count"]:
        sizes = f"{cut['characters'] // n:,} characters to {cut['characters_kept'] // n:,}"
        lines += [
            f'{n} of these contexts are longer than a window. In every column, "as written" too,',
            f"they are cut to the answer's sentence and its neighbours: on average from {sizes}.",
            "",
        ]
    if others:
        rows = [[f"against {printable(first['name'])}", "F1 as written", "gap"]]
        for setting in others:
            changes = setting["against_first"].values()
            rows.append(
                [printable(setting["name"]), *(with_interval(*c.values()) for c in changes)]
            )
        lines += [*aligned(rows), "", "A difference whose interval holds 0 may be noise."]
        if any(len(setting["runs"]) == 1 for setting in settings):
            lines.append("With one run of a setting, the luck of its seed is not in the interval.")
        lines.append("")
    return lines + [f"{printable(s['name'])}. {s['probe']['verdict']}" for s in settings]


def report(result: dict) -> str:
    lines = data_report(result["data"])
    if "settings" in result:
        lines += ["", *models_report(result["settings"], result["cut"])]
    return "\n".join(lines)
