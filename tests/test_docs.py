"""What the docs promise: the demo, pictures, scripts, tables, and the wheel."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from graphlib import TopologicalSorter
from unittest.mock import Mock

import pytest
import torch
from conftest import INPUTS, ROOT

import ask
import audit
import benchmark
import demo
import paraphrase
import plot
import report
import reproduce
from plumbing.command import parse
from plumbing.reading import read_values


@pytest.mark.parametrize(
    "files, use, absent",
    [
        ("pghc", "from pghc import LearnedMixin, Objective", "tokenizers safetensors"),
        ("bert", "from bert import load_bert; load_bert(sys.argv[1])", "tokenizers"),
        (
            "scorer",
            "from scorer import em_and_f1; assert em_and_f1('a b', ['B']) == (1, 1)",
            "torch",
        ),
        ("data sentences", "import data; assert data.sentence_starts('Hi. Bye.') == [0, 4]", ""),
    ],
)
def test_a_chapter_can_be_copied_alone(model, tmp_path, files, use, absent):
    for name in files.split():
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    absent = ["huggingface_hub", "transformers", "plumbing", *absent.split()]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); {use}"
    assert subprocess.run([sys.executable, "-c", code, model], cwd=tmp_path).returncode == 0


def test_imports_point_one_way():
    """Each floor imports only from below, and with no cycle. Imports inside functions count."""
    floors = ["bert pghc sentences scorer", "data", "plumbing", "evaluate", "train audit ask"]
    floors += ["paraphrase plot demo"]
    floor = {name: i for i, names in enumerate(floors) for name in names.split()}
    graph = {}
    for file in {*ROOT.glob("*.py"), *ROOT.glob("plumbing/*.py")} - {ROOT / "setup.py"}:
        me = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        graph[me] = set()
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[me] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                graph[me] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
        for other in {name.split(".")[0] for name in graph[me]} & floor.keys():
            allowed = other == "plumbing" == me.split(".")[0] or (me, other) == ("pghc", "bert")
            assert allowed or floor[other] < floor[me.split(".")[0]], (me, other)
    TopologicalSorter(graph).prepare()  # raises on a cycle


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


def test_an_exercise_trains_one_model(capsys, tmp_path):
    demo.main(demo.Settings(steps=2, only="lm+pg+hc", out=str(tmp_path)))
    assert [run.parent.name for run in tmp_path.glob("*/*/metrics.json")] == ["lm-pg-hc"]
    assert re.search(r"answer in sentence +lm \+ PGHC\n", capsys.readouterr().out)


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
    monkeypatch.setitem(reproduce.MODELS, "medium", f"--model={model} --epochs=1")
    monkeypatch.setitem(reproduce.GROUPS, "holdout", ["k1,lm,holdout"])
    clean = (INPUTS / "clean.json").read_text("utf-8")
    articles = [json.loads(clean.replace('"id": "', f'"id": "{n}'))["data"][0] for n in range(10)]
    (tmp_path / "train").write_text(json.dumps({"data": articles}))
    files = dict(train="train", dev=str(INPUTS / "clean.json"), results="mine.jsonl")
    for _ in range(2):
        reproduce.main(reproduce.Settings(["seeds", "holdout"], medium=True, only=["lm"], **files))
    rows = read_values("mine.jsonl", "")
    found = [(row["train_questions"], row["config"]["seed"], row["config"]["hc"]) for row in rows]
    assert found == [(10, 0, False), (10, 1, False), (10, 2, False), (9, 0, False)]
    assert rows[-1]["sha256"]["dev"] != rows[0]["sha256"]["dev"]
    monkeypatch.setattr(report, "RECORDS", reproduce.recorded("mine.jsonl"))
    mean = sum(row["f1"] for row in rows[:3]) / 3
    assert re.search(rf"\| lm \| .* / {mean:.2f} ± .* \(3\) \|\n$", report.table(".*,lm; F1="))


def test_every_recorded_run_is_what_its_name_means_today():
    for name, row in report.RECORDS.items():
        s = reproduce.settings_of(name.replace(",holdout", ""), reproduce.Settings([]))
        assert all(reproduce.agrees(row, s, key) for key in s.deciding()), name


def test_a_failed_drawing_leaves_the_earlier_picture(tmp_path, monkeypatch):
    def half(self, path, **_):
        path.write_text("half")
        raise OSError("No space left on device")

    (tmp_path / "f.png").write_text("earlier")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half)
    with pytest.raises(OSError, match="No space"):
        plot.draw({"a": plot.mean_and_spread([[1] * 5])}, tmp_path / "f.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_reproduce_translates_just_the_questions_that_it_trains_on(
    model, made_up, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(reproduce.MODELS, "medium", f"--model={model} --epochs=1")
    translators = [lambda texts: [f"{text} Who?" for text in texts]]
    monkeypatch.setattr(paraphrase, "load_translators", lambda *_: translators)
    for name in reproduce.CORPUS:
        shutil.copy(INPUTS / "clean.json", name)
    files = dict(train=made_up, dev=made_up, corpus=".", results="mine.jsonl")
    reproduce.main(reproduce.Settings(["paraphrase"], medium=True, **files))
    _, _, *rows = reproduce.recorded("mine.jsonl").values()
    assert len((tmp_path / "runs/mine/paraphrases-seed1.jsonl").read_text().splitlines()) == 3
    assert [(row["train_questions"], row["notes"]["paraphrases"]) for row in rows] == [(3, {})] * 4


def test_reproduce_refuses_a_stale_record_and_an_unknown_method(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(reproduce.MODELS, "medium", f"--model={model} --epochs=1")
    clean = str(INPUTS / "clean.json")
    files = dict(train=clean, dev=clean, results="mine.jsonl")
    s = reproduce.Settings(["main"], medium=True, only=["lm"], **files)
    reproduce.main(s)
    with pytest.raises(ValueError, match="--only ml is not among"):
        reproduce.main(replace(s, only=["ml"]))
    with pytest.raises(ValueError, match="another dev"):
        reproduce.main(replace(s, dev=str(INPUTS / "flat.jsonl")))
    monkeypatch.setitem(reproduce.MODELS, "medium", f"--model={model} --epochs=1 --lr=0.1")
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
    rows = read_values(made_up, "")
    paragraphs = [{"context": row["context"], "qas": [row]} for row in rows]
    (tmp_path / "train").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    monkeypatch.setattr(benchmark, "SIDE", 64)
    monkeypatch.setattr(torch, "compile", Mock(side_effect=RuntimeError("no compiler")))
    out, file = tmp_path / "speed.json", str(tmp_path / "train")
    out.write_text('[{"hardware": "another", "model": "m", "rivals": {}}]')
    benchmark.main(benchmark.Settings(model, file, file, 2, "cpu", str(out)))
    kept, row = json.loads(out.read_bytes())
    assert kept["hardware"] == "another"
    assert list(row["rivals"]) == [
        f"{job}, {how}" for job in ("Training", "Scoring") for how in ("SDPA", "eager attention")
    ]
    assert 0 < row["facts"]["Fast's share of that"] < float("inf")
    theirs, ours = row["rivals"]["Training, eager attention"]
    ratio = theirs / ours
    assert re.search(rf"eager attention \|.*\| {ratio:.2f} \|", report.speed(row))


def test_the_tables_are_those_of_the_recorded_runs():
    for page, text in report.pages().items():
        assert page.read_text("utf-8") == text, "run scripts/report.py"


def test_the_wheel_is_one_package_that_takes_nobodys_names(qa_model, tmp_path):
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
    assert [p.name for p in site.iterdir() if p.suffix != ".dist-info"] == ["pghc"]
    assert "pghc = pghc.plumbing:main" in next(site.glob("*/entry_points.txt")).read_text()
    (tmp_path / "data.py").write_text("raise SystemExit('the user has a data.py too')")
    code = f"""
import sys
from pghc import symmetric_kl, audit, demo, plot
from pghc.ask import load
from pghc.plumbing import main
assert load({qa_model!r})(question="Who?", context="Rome")["answer"] == "Rome"
main()
assert not {{"bert", "evaluate", "plumbing", "sentences", "transformers"}} & sys.modules.keys()
"""
    clean = INPUTS / "clean.json"
    line = [sys.executable, "-c", code, "evaluate", "--run", qa_model, "--dev", clean]
    env = os.environ | {"PYTHONPATH": str(site)}
    options = dict(cwd=tmp_path, env=env, capture_output=True, text=True)
    done = subprocess.run([*line, "--paraphrased", clean], **options)
    assert done.returncode == 0 and "3 pairs" in done.stdout, done.stderr
