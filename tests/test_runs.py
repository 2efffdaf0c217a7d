"""Nothing is lost: interruptions, full disks, folders in use, and other programs' loaders."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import CPU, INPUTS, ROOT, flags, make_model, trainer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, BertForQuestionAnswering

import evaluate
import train
from bert import Layout
from plumbing import models, writing
from plumbing.folders import METRICS
from plumbing.models import WEIGHTS
from plumbing.questions import read_questions
from plumbing.run import CHECKPOINT


def weights(folder):
    return Path(folder, WEIGHTS).read_bytes()


@pytest.fixture
def at_step(monkeypatch):
    """Arrange for `event(trainer)` to happen once, just before the nth step from now."""
    step = train.Trainer.step

    def arrange(n, event):
        count = iter(range(1, 10**6))

        def wrapped(self, *arguments):
            if next(count) == n:
                event(self)
            return step(self, *arguments)

        monkeypatch.setattr(train.Trainer, "step", wrapped)

    return arrange


@pytest.fixture
def interrupt(run, at_step):
    def stop(n, number=signal.SIGINT, **changes):
        at_step(n, lambda _: signal.raise_signal(number))
        with pytest.raises(SystemExit) as stopped:
            run(**changes)
        assert stopped.value.code == 128 + number

    return stop


@pytest.mark.parametrize(
    "n, number, debias, recipe",
    [
        (3, signal.SIGINT, "lm", "paper"),
        (4, signal.SIGTERM, "lineup", "fast"),
        (9, signal.SIGINT, "rp", "paper"),
    ],
)
def test_a_signal_saves_and_the_run_continues(
    run, base, interrupt, tmp_path, capsys, n, number, debias, recipe
):
    settings = dict(max_steps=9, debias=debias, recipe=recipe)  # an epoch is 4 steps
    whole = run(**settings, out=str(tmp_path / "whole"))
    interrupt(n, number, **settings)
    continued = run(**settings)
    assert (continued["loss"], continued["unchanged"]) == (whole["loss"], whole["unchanged"])
    assert f"continuing from step {n}" in capsys.readouterr().err
    assert weights(base["out"]) == weights(tmp_path / "whole")
    assert not list(Path(base["out"]).glob("checkpoint.*"))


def test_killed_twice_it_ends_with_the_same_bits(base, tmp_path):
    def start(out):
        line = flags(base | dict(max_steps=60, save_every=3, out=out))
        return subprocess.Popen(
            [sys.executable, ROOT / "train.py", *line], stderr=subprocess.DEVNULL
        )

    checkpoint, last = Path(base["out"], CHECKPOINT), None
    for delay in 0.0, 0.05:
        process = start(base["out"])
        while not checkpoint.exists() or checkpoint.stat().st_mtime_ns == last:
            assert process.poll() is None
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
        process.wait()
        last = checkpoint.stat().st_mtime_ns
    assert [p.wait() for p in (start(base["out"]), start(tmp_path / "whole"))] == [0, 0]
    assert weights(base["out"]) == weights(tmp_path / "whole")


def test_a_finished_run_and_a_strangers_folder_are_left_alone(run, base, model):
    run()
    before = weights(base["out"]), weights(model)
    with pytest.raises(ValueError, match="finished run"):
        run(seed=1)
    with pytest.raises(ValueError, match="exists, and is not"):
        run(out=model)
    assert (weights(base["out"]), weights(model)) == before


def test_a_folder_in_use_is_refused(run, base):
    with writing.lock(Path(base["out"], ".lock"), ""):
        with pytest.raises(ValueError, match="another process"):
            run()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


WRITTEN = ["training.json", "config.json", "tokenizer.json", "tokenizer_config.json"]
WRITTEN += ["predictions.json", METRICS, WEIGHTS]


@pytest.mark.parametrize("name", [*WRITTEN, CHECKPOINT, ".lock", "run.json"])
@pytest.mark.parametrize("text", ['{"format_version": 1, "identity": {"user": "me"}}', "notes"])
def test_someones_file_is_refused_before_any_work(run, base, monkeypatch, name, text):
    Path(base["out"]).mkdir()
    Path(base["out"], name).write_text(text)
    monkeypatch.setattr("train.read_questions", lambda _: pytest.fail("work began"))
    with pytest.raises(ValueError, match=f"{name} exists, and is not"):
        run()
    assert contents(base["out"]) == {Path(base["out"], name): text.encode()}


def test_someones_file_in_a_stopped_run_is_refused(run, base, interrupt):
    interrupt(1)
    for name in WRITTEN:
        Path(base["out"], name).write_text('{"mine": 1}')
        before = contents(base["out"])
        with pytest.raises(ValueError, match=f"{name} exists, and is not"):
            run()
        assert contents(base["out"]) == before
        Path(base["out"], name).unlink()


def test_other_files_share_the_folder_unharmed(run, base):
    Path(base["out"], ".partial").mkdir(parents=True)
    for name in "notes.txt", ".partial/draft":
        Path(base["out"], name).write_text("mine")
    before = contents(base["out"])
    run()
    assert before.items() <= contents(base["out"]).items()


def test_two_writes_into_one_folder_can_overlap(tmp_path):
    for other in "b", "a":
        with writing.atomic(tmp_path / "a") as partial:
            partial.write_text("ended last")
            writing.write_json(tmp_path / other, 1)
    assert contents(tmp_path) == {tmp_path / "a": b"ended last", tmp_path / "b": b"1\n"}


def test_what_a_killed_write_left_is_cleared(run, base, interrupt):
    interrupt(1)
    never_ended = writing.atomic(Path(base["out"], CHECKPOINT))
    partial = never_ended.__enter__()
    partial.write_text("half")
    run()
    assert not partial.parent.exists()


def test_a_crash_while_the_model_is_saved_can_be_continued(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(models, "write_tensors", lambda *_: 1 / 0)
        run()
    assert run()["steps"] == 3


@pytest.fixture
def native_bf16(monkeypatch):
    return lambda has: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has)


@pytest.mark.parametrize("began, other", [("bf16", "fp32"), ("fp32", "bf16")])
def test_a_run_keeps_its_precision(run, base, interrupt, native_bf16, tmp_path, began, other):
    native_bf16(began == "bf16")
    assert run(out=str(tmp_path / began))["precision"] == began
    interrupt(1)
    native_bf16(other == "bf16")
    assert run(out=str(tmp_path / other))["precision"] == other
    assert run()["precision"] == began
    assert weights(base["out"]) == weights(tmp_path / began) != weights(tmp_path / other)


def test_fp32_can_be_forced(run, native_bf16):
    native_bf16(True)
    assert run(fp32=True)["precision"] == "fp32"


def test_fp16_after_fp32_gets_a_working_loss_scale(run, base, interrupt, at_step):
    interrupt(1, fp32=True)
    path, scales = Path(base["out"], "run.json"), []
    path.write_text(path.read_text().replace('"fp32"', '"fp16"'))
    at_step(1, lambda t: scales.append(t.scaler.get_scale()))
    run()
    assert scales == [2**16]


def test_only_the_same_experiment_resumes(run, base, interrupt, tmp_path):
    copy = Path(shutil.copy(base["train"], tmp_path / "copy"))
    interrupt(1, train=str(copy))
    with pytest.raises(ValueError, match="lr was 0.001, now 0.5"):
        run(lr=0.5)
    with pytest.raises(ValueError, match="model was sha256"):
        run(model=make_model(tmp_path / "other", intermediate_size=8))
    copy.write_bytes(copy.read_bytes().replace(b"What", b"Which"))
    with pytest.raises(ValueError, match="train was sha256"):
        run(train=str(copy))
    with pytest.raises(ValueError, match="not trained yet"):
        models.load_trained(base["out"], CPU)
    assert run(micro_batch=2, save_every=1)["steps"] == 3  # the same data under another name


def test_a_run_keeps_what_it_began_with_unless_told_otherwise(run, interrupt, capsys):
    began = dict(debias="poe", split="k2", pg=True, hc=True, kl_after_prior=False)
    interrupt(1, **began)
    with pytest.raises(ValueError, match="kl_after_prior was False"):
        run(**began | {"kl_after_prior": True})
    assert began.items() <= run(debias="poe", split=None)["config"].items()
    assert "goes on with split=k2" in capsys.readouterr().err


def test_default_folders_tell_runs_apart(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for change in {}, {"lr": 0.01}, {"train": str(INPUTS / "clean.json")}:
        run(out=None, **change)
    assert len(list(tmp_path.glob("runs/k1-lm-pg-hc-seed0-*/metrics.json"))) == 3


def test_weights_survive_a_crash_in_evaluation(run, base, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(evaluate, "predict", lambda *_: 1 / 0)
        run()
    before = weights(base["out"])
    monkeypatch.setattr(train, "fit", lambda *_: pytest.fail("trained again"))
    assert run()["steps"] == 3 and weights(base["out"]) == before


def test_a_full_disk_leaves_the_last_checkpoint(run, base, interrupt, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    interrupt(1)
    good = Path(base["out"], CHECKPOINT).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(writing, "save_file", full)
        run(save_every=1)
    assert Path(base["out"], CHECKPOINT).read_bytes() == good
    assert set(os.listdir(base["out"])) - {".lock"} == {"run.json", CHECKPOINT}
    assert run()["steps"] == 3


@pytest.mark.parametrize("poisoned", ["loss", "weights"])
def test_what_is_not_finite_is_never_saved(run, base, interrupt, at_step, poisoned):
    def poison(t):  # no row is long enough to use the last position, so the loss stays finite
        t.model.reader.bert.embeddings.position.weight.data[-(poisoned == "weights")] = torch.nan

    interrupt(1)
    good = Path(base["out"], CHECKPOINT).read_bytes()
    at_step(1, poison)
    with pytest.raises(ValueError, match=f"the {poisoned} .* not finite"):
        run(save_every=1)
    assert Path(base["out"], CHECKPOINT).read_bytes() == good
    assert not Path(base["out"], WEIGHTS).exists()


def test_without_hc_transformers_gives_the_same_logits(run, base):
    run(hc=False)
    theirs, info = AutoModelForQuestionAnswering.from_pretrained(
        base["out"], output_loading_info=True
    )
    assert type(theirs) is BertForQuestionAnswering and not any(info.values())
    reader, encoder = models.load_trained(base["out"], CPU)
    questions, notes = read_questions(INPUTS / "whitespace-and-accents.json")
    b = encoder.batch(encoder.windows(encoder.examples(questions)[0]))
    tokenizer = AutoTokenizer.from_pretrained(base["out"])
    output = theirs(**tokenizer(questions[0].text, questions[0].context, return_tensors="pt"))
    expected = torch.stack([output.start_logits, output.end_logits], dim=1)
    assert_close(reader(b.ids, b.segments, Layout(b.mask))[0], expected, atol=1e-4, rtol=0)


def test_with_hc_transformers_refuses(run, base):
    run()
    for loader in AutoModelForQuestionAnswering, BertForQuestionAnswering:
        with pytest.raises((ValueError, RuntimeError)):
            loader.from_pretrained(base["out"])


def test_a_later_format_is_refused(run, base):
    run()
    path = Path(base["out"], "config.json")
    path.write_text(path.read_text().replace('"format_version": 3', '"format_version": 4'))
    with pytest.raises(ValueError, match="format version 4"):
        models.load_trained(base["out"], CPU)


@pytest.mark.parametrize("version", [1, 2])
def test_folders_of_earlier_formats_open_whole(tmp_path, native_bf16, at_step, version):
    """Commits 87c3ff2 and 1582ff5 wrote these. Never write them again: add a migration."""
    stored = Path(shutil.copytree(ROOT / f"tests/format-{version}", tmp_path / "stored"))
    clean, finished = str(INPUTS / "clean.json"), stored / "finished"
    assert evaluate.evaluate(evaluate.Settings([str(finished)], dev=clean))["exact_match"] == 100
    saved, found = load_file(stored / "stopped" / CHECKPOINT), {}

    def look(t):
        for name, p in t.model.named_parameters():
            for kind, tensor in ({"model": p} | t.adam.state[p]).items():
                found[f"{kind}/{name.removeprefix('mix.')}"] = tensor.detach().clone()
        assert t.model.kl_after_prior == (version == 2)

    at_step(1, look)
    native_bf16(True)
    files = dict(model=str(ROOT / "tests/format-1/bert"), train=clean, dev=clean)
    s = train.Settings(**files, max_length=128, lr=0.02, max_steps=100, out=str(stored / "stopped"))
    continued = train.train(s)
    assert_close(found, {k: t for k, t in saved.items() if "progress" not in k}, atol=0, rtol=0)
    assert [continued[k] for k in ("precision", "steps", "exact_match")] == ["fp32", 100, 100]
    assert continued["loss"][:9] == json.loads((finished / METRICS).read_bytes())["loss"][:9]


def test_a_run_that_could_not_be_saved_is_refused_at_once(run, model, monkeypatch):
    free = 3 * sum(p.nbytes for p in trainer(model).parameters) - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(OSError, match="MB of disk"):
        run()
    free += 1
    assert run()["steps"] == 3


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
@pytest.mark.parametrize("kind", ["link", "broken link", "pipe", "folder"])
def test_an_output_is_a_plain_file(tmp_path, kind):
    out, ours = tmp_path / "out", tmp_path / "ours"
    ours.write_text("mark")
    writing.check_output(ours, "mark", "--out")
    if "link" in kind:
        out.symlink_to(ours if kind == "link" else tmp_path / "absent")
    else:
        (os.mkfifo if kind == "pipe" else os.mkdir)(out)
    with pytest.raises(ValueError, match="another --out"):
        writing.check_output(out, "mark", "--out")


def test_a_run_that_began_with_squads_dev_set_keeps_it(run, base, interrupt, monkeypatch):
    interrupt(1)
    monkeypatch.setattr("plumbing.downloads.squad", lambda _: base["dev"])
    assert run(dev=None)["count"] == 60
