"""Pictures of finished runs. Needs matplotlib: pip install ".[plot]"

python plot.py runs/a runs/b --out f1.png   F1 by answer sentence, a line for each setting
python plot.py runs/k1 runs/k2 --heat-map   a row for each setting: give one for each split
python plot.py audit.json                   the probe, from a file that audit.py --json wrote

The seeds of one setting share a line, with a band of one standard deviation around it.
"""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data import BUCKETS
from plumbing import command
from plumbing.command import flag
from plumbing.folders import group_by_setting
from plumbing.notes import printable
from plumbing.reading import field, read_json
from plumbing.writing import atomic, check_output

SIGNATURE = "drawn by pghc"  # in each picture's metadata: only such a file is ever replaced
PLACES = ["first", "middle", "last"]


class Line(NamedTuple):
    mean: np.ndarray
    spread: np.ndarray


@dataclass
class Settings:
    runs: list[str] = flag(MISSING, "run folders, or files written by --json", nargs="+")
    out: str = flag("f1-by-sentence.png", "the picture to write: .png, .svg or .pdf")
    heat_map: bool = flag(False, "draw a grid of runs against the answer's sentence")


def f1_by_sentence(metrics: dict, where: str = "") -> list[float]:
    """NaN, which is not drawn, where there were no questions."""
    rows = field(metrics, "by_sentence", where, dict)
    where += ": by_sentence"
    return [
        field(row, "f1", where, float, int) if field(row, "count", where, int) else np.nan
        for row in (field(rows, bucket, where, dict) for bucket in BUCKETS)
    ]


def mean_and_spread(runs: list[list[float]]) -> Line:
    return Line(np.mean(runs, axis=0), np.std(runs, axis=0, ddof=1 if len(runs) > 1 else 0))


def probe_lines(audit: dict, where: str) -> dict[str, Line]:
    lines = {}
    for setting in field(audit, "settings", where, list):
        probe = field(setting, "probe", where, dict)
        f1, spread = (field(probe, key, where, dict) for key in ("f1", "spread"))
        means = [field(f1, place, where, float, int) for place in PLACES]
        spreads = [field(spread, place, where, float, int, type(None)) or 0 for place in PLACES]
        lines[field(setting, "name", where, str)] = Line(np.array(means), np.array(spreads))
    return lines


def label_ends(axes: Any, ends: list[tuple[float, str, Any]]) -> None:
    """Write each (height, name, colour) at its line's end, pushed up where two would collide."""
    floor, top = axes.get_ylim()
    for y, name, color in sorted(ends, key=lambda end: end[0]):
        floor = max(y, floor + top / 18)
        axes.text(1.01, floor, name, color=color, va="center", transform=axes.get_yaxis_transform())


def draw(
    lines: dict[str, Line],
    out: str | Path,
    title: str = "",
    heat_map: bool = False,
    ticks: list[str] = BUCKETS,
) -> None:
    rows = {printable(name): line for name, line in lines.items()}
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError('pictures need an extra: pip install ".[plot]"') from None
    with rc_context({"text.parse_math": False}):  # a $ in a folder's name is just a $
        figure = Figure(figsize=(6, 3.8), dpi=130)
        axes = figure.subplots()
        if heat_map:
            grid = np.array([line.mean for line in rows.values()])
            figure.colorbar(axes.imshow(grid, cmap="Blues", vmin=0, aspect="auto"), label="F1")
            axes.set_yticks(range(len(rows)), list(rows))
            for (y, x), f1 in np.ndenumerate(grid):
                ink = "white" if f1 > 0.6 * np.nanmax(grid) else "black"
                axes.text(
                    x, y, "" if np.isnan(f1) else f"{f1:.0f}", c=ink, ha="center", va="center"
                )
        else:
            ends = []
            for i, (name, (mean, spread)) in enumerate(rows.items()):
                color = axes.plot(mean, marker="osD^v"[i % 5])[0].get_color()
                axes.fill_between(
                    range(len(mean)), mean - spread, mean + spread, fc=color, alpha=0.2
                )
                ends += [(y, name, color) for y in mean[~np.isnan(mean)][-1:]]
            axes.set(ylabel="F1", ylim=(0, 1.05 * axes.get_ylim()[1]))  # room for the top marker
            label_ends(axes, ends)
            axes.grid(axis="y", alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        axes.set_xticks(range(len(ticks)), ticks)
        probed = ticks == PLACES
        xlabel = (
            "where the answer's sentence is put" if probed else "sentence that holds the answer"
        )
        axes.set(xlabel=xlabel, title=title)
        with atomic(Path(out)) as partial:
            figure.savefig(partial, bbox_inches="tight", metadata={"Creator": SIGNATURE})


def main(s: Settings) -> None:
    out = Path(s.out)
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError("--out must end in .png, .svg or .pdf")
    check_output(out, SIGNATURE, "--out")
    found = {
        run: read_json(Path(run, "metrics.json") if Path(run).is_dir() else Path(run))
        for run in s.runs
    }
    if all("probe" in record for record in found.values()):
        lines = {}
        for file, audit in found.items():
            for name, line in probe_lines(audit, file).items():
                # Two audits may each have a setting of one name.
                lines[f"{name} ({file})" if len(found) > 1 else name] = line
        draw(lines, out, heat_map=s.heat_map, ticks=PLACES)
    else:
        lines = {
            name: mean_and_spread([f1_by_sentence(found[run], run) for run in runs])
            for name, runs in group_by_setting(list(found)).items()
        }
        draw(lines, out, heat_map=s.heat_map)
    print(printable(s.out))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
