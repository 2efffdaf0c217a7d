"""What the docs promise: the demo, pictures, scripts, tables, and the wheel."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from conftest import INPUTS, ROOT

import ask
import audit
import benchmark
import demo
import holdout
import pghc
import plot
import report
import reproduce
import train
from plumbing import translation
from plumbing.flags import parse


@pytest.mark.parametrize(
    "file, use",
    [
        ("pghc.py", "from pghc import position_views, symmetric_kl, learned_mixin, Objective"),
        ("bert.py", "from bert import load_bert; load_bert(sys.argv[1])"),
    ],
)
def test_a_chapter_can_be_copied_alone(model, tmp_path, file, use):
    shutil.copy(ROOT / file, tmp_path)
    absent = ["huggingface_hub", "tokenizers", "transformers", "plumbing"]
    absent += ["safetensors"] * (file == "pghc.py")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); {use}"
    assert subprocess.run([sys.executable, "-c", code, model], cwd=tmp_path).returncode == 0


def test_the_first_lesson_runs_without_the_second(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "paraphrase", None)
    assert run()["steps"] == 3


def test_demo(capsys, tmp_path):
    """Downloads the real 2-layer BERT, which has a vocab.txt and no tokenizer.json."""
    demo.main(demo.Settings(steps=30, out=str(tmp_path / "my models")))
    out = capsys.readouterr().out
    (line,) = (line for line in out.splitlines() if line.startswith("picked sentence 1"))
    plain, *_, move = (float(share) for share in re.findall(r"(\d+)%", line))
    assert "made up" in out and plain > 90 and move < 70

    # The commands that it ends with work as printed, on the models that it kept.
    asking, auditing = (shlex.split(line) for line in out.splitlines()[-2:])
    assert (asking[1], auditing[1]) == ("ask.py", "audit.py")
    answer = re.search(r"^  none +(.*) \(wrong\)", out, re.MULTILINE)[1]
    assert answer in asking[-1].split(".")[0]
    ask.main(parse(ask.Settings, "", asking[2:]))
    assert capsys.readouterr().out.splitlines()[0] == answer
    found = audit.audit(parse(audit.Settings, "", [*auditing[2:], "--sample", "30"]))
    assert [row["name"] for row in found["settings"]] == [
        f"{method} on k1" for method in ("none", "lm", "lm + PGHC", "move")
    ]


@pytest.mark.parametrize("heat_map", [False, True])
def test_a_plot_shows_names_as_text(run, tmp_path, heat_map):
    file = tmp_path / r"_$\oops$"
    file.write_text(json.dumps(run()))
    plot.main(plot.Settings([str(file)], str(tmp_path / "f.svg"), heat_map))
    assert str(file) in (tmp_path / "f.svg").read_text("utf-8")


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_plot_replaces_only_a_plot(run, base, tmp_path, suffix):
    run()
    out = tmp_path / f"f{suffix}"
    out.write_text("a holiday picture")
    for name, message in (out, "another --out"), (out.with_suffix(""), "must end in"):
        with pytest.raises(ValueError, match=message):
            plot.main(plot.Settings([base["out"]], str(name)))
    assert out.read_text() == "a holiday picture"
    out.unlink()
    plot.main(plot.Settings([base["out"]], str(out)))
    lines = out.read_bytes()
    plot.main(plot.Settings([base["out"]], str(out), heat_map=True))
    assert out.read_bytes() != lines


@pytest.mark.parametrize("text", ['[{"name": "mine"}]', '{"name": "mine"}', "notes"])
def test_the_scripts_leave_someones_file_alone(tmp_path, text):
    mine = tmp_path / "mine"
    mine.write_text(text)
    with pytest.raises(ValueError, match="mine"):
        benchmark.main(benchmark.Settings(out=str(mine)))
    with pytest.raises(ValueError, match="mine"):
        reproduce.main(reproduce.Settings(["main"], results=str(mine)))
    assert mine.read_text() == text


def test_reproduce_chooses_on_held_out_articles_and_skips_what_is_done(
    model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(reproduce.RECIPES["small"], "model", model)
    clean = (INPUTS / "clean.json").read_text("utf-8")
    articles = [json.loads(clean.replace('"id": "', f'"id": "{n}'))["data"][0] for n in range(10)]
    (tmp_path / "train").write_text(json.dumps({"data": articles}))
    files = dict(train="train", dev=str(INPUTS / "clean.json"), results="mine.jsonl")
    for _ in range(2):
        reproduce.main(reproduce.Settings(["seeds"], small=True, **files))
    r = report.Results(tmp_path / "mine.jsonl")
    assert len(r.rows) == len((tmp_path / "mine.jsonl").read_text().splitlines()) == 20
    held = [row for name, row in r.rows.items() if "holdout" in name]
    assert [(row["train_questions"], row["count"]) for row in held] == [(9, 3)] * 11
    assert len(r.seeds("small", reproduce.best_of_ours(r.rows, "small"), {})) == 3
    assert re.search(r"\| lm \| .* ± .* \(3\) \| 72.36 / 80.97", report.tables(r)["headline"])


def test_the_best_remedy_has_the_highest_mean_over_its_seeds():
    f1 = {(method, 0): 50 for method in reproduce.OURS} | {("move", 0): 49, ("move", 1): 53}
    results = {
        reproduce.run_name("small", method, {"seed": seed}, holdout=True): {"f1": value}
        for (method, seed), value in f1.items()
    }
    results[reproduce.run_name("small", "poe", {})] = {"f1": 99}  # on dev
    assert reproduce.best_of_ours(results, "small") == "move"
    assert reproduce.best_of_ours(results, "base") is None


def test_runs_that_start_together_share_the_held_out_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").write_text(json.dumps({"data": [{"paragraphs": [0] * 9999}] * 10}))
    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(holdout.hold_out, ["train"] * 4))[0]
    sizes = [len(json.loads((tmp_path / file).read_text())["data"]) for file in files.values()]
    assert sizes == [9, 1]


def test_reproduce_translates_just_the_questions_that_it_trains_on(
    model, made_up, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(reproduce.RECIPES["small"], "model", model)
    translators = [lambda texts: [f"{text} Who?" for text in texts]]
    monkeypatch.setattr(translation, "load_translators", lambda _: translators)
    for name in reproduce.CORPUS.values():
        shutil.copy(INPUTS / "clean.json", name)
    files = dict(train=made_up, dev=made_up, corpus=".", results="mine.jsonl")
    reproduce.main(reproduce.Settings(["paraphrase"], small=True, **files))
    _, *rows = reproduce.read_results("mine.jsonl").values()
    assert len((tmp_path / "runs/mine/paraphrases.jsonl").read_text().splitlines()) == 3
    assert [(row["train_questions"], row["notes"]["paraphrases"]) for row in rows] == [(3, {})] * 3


@pytest.mark.parametrize("pg", [False, True])
def test_the_mixin_is_watched_as_it_trains(run, monkeypatch, pg):
    seen, mixin = [], pghc.learned_mixin

    def spy(log_p, prior, trust, mask):
        strength = (mixin(log_p, prior, trust, mask) - log_p).detach()[:, 0]
        inside = prior[:, 0].argmax(dim=1, keepdim=True)
        gate = strength.gather(1, inside)[:, 0] - strength[:, 0]  # [CLS] has no prior
        seen.append([gate.mean().item(), (log_p.exp() * prior).sum(dim=-1).mean().item()])
        return mixin(log_p, prior, trust, mask)

    monkeypatch.setattr(pghc, "learned_mixin", spy)
    monkeypatch.setitem(train.REMEDIES, "lm", train.Remedy("", mix=spy))
    with holdout.watch_mixin(steps=1) as means:
        run(pg=pg)
    assert [means["gate"], means["own_mass"]] == pytest.approx(seen[-1], abs=1e-3)


def test_reproduce_refuses_a_stale_record_and_an_unknown_method(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(reproduce.RECIPES["small"], "model", model)
    clean = str(INPUTS / "clean.json")
    files = dict(train=clean, dev=clean, results="mine.jsonl")
    s = reproduce.Settings(["main"], small=True, only=["lm"], **files)
    reproduce.main(s)
    with pytest.raises(ValueError, match="--only ml is not among"):
        reproduce.main(replace(s, only=["ml"]))
    with pytest.raises(ValueError, match="another dev"):
        reproduce.main(replace(s, dev=str(INPUTS / "flat.jsonl")))
    monkeypatch.setitem(reproduce.RECIPES["small"], "lr", 0.1)
    for _ in "the record", "and without it, the run's folder":
        with pytest.raises(ValueError, match="another lr"):
            reproduce.main(s)
        (tmp_path / "mine.jsonl").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "text", ["[]", '{"by_sentence": {}}', '{"by_sentence": {"1": {"count": 1, "f1": "high"}}}']
)
def test_plot_names_a_bad_record(tmp_path, text):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(ValueError, match="bad"):
        plot.main(plot.Settings([str(tmp_path / "bad")], str(tmp_path / "f.png")))


def test_the_benchmark_runs(model, made_up, tmp_path, monkeypatch):
    rows = benchmark.read_values(made_up, "")
    paragraphs = [{"context": row["context"], "qas": [row]} for row in rows]
    (tmp_path / "train").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    monkeypatch.setattr(benchmark, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(benchmark, "SIDE", 64)
    monkeypatch.setattr(torch, "compile", Mock(side_effect=RuntimeError("no compiler")))
    out, file = tmp_path / "speed.json", str(tmp_path / "train")
    out.write_text('[{"hardware": "another", "model": "m", "matrix_share": 1}]')
    benchmark.main(benchmark.Settings(model, file, file, 2, "cpu", str(out)))
    kept, row = json.loads(out.read_bytes())
    assert kept["hardware"] == "another"
    assert "| Training: transformers, compiled | failed |" in report.speed(row)
    ratio = row["peer_eager"]["ms"] / row["peer_eager"]["ours_ms"]
    assert re.search(rf"eager attention \|.*\| {ratio:.2f} \|", report.speed(row))


def test_the_tables_are_those_of_the_recorded_runs():
    for page, text in report.pages(report.Results(ROOT / "docs/results.jsonl")).items():
        assert page.read_text("utf-8") == text, "run scripts/report.py"


def test_the_wheel_keeps_its_modules_private(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for file in [
        *ROOT.glob("*.py"),
        *(ROOT / n for n in ("pyproject.toml", "README.md", "LICENSE")),
    ]:
        shutil.copy(file, source)
    shutil.copytree(ROOT / "plumbing", source / "plumbing")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert [p.name for p in site.iterdir() if p.suffix != ".dist-info"] == ["_pghc"]
    assert (
        "pghc = _pghc.plumbing.launcher:main" in next(site.glob("*/entry_points.txt")).read_text()
    )
    (tmp_path / "data.py").write_text("raise SystemExit('the user has a data.py too')")
    (tmp_path / "p").write_text('{"a": "1721"}')
    line = [
        sys.executable,
        "-c",
        "from _pghc.plumbing.launcher import main; main()",
        "evaluate",
        "--json",
    ]
    line += ["--predictions", "p", "--dev", INPUTS / "clean.json"]
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True)
    assert json.loads(done.stdout)["by_sentence"]["1"]["f1"] == 100
