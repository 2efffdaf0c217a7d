"""The real command, its settings, and one step."""

import json
import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import INPUTS, command, flags, gradients, paired, trainer, write_lines
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import bert
import evaluate
import train
from data import Encoder, TrainingSet
from plumbing import devices
from plumbing.command import parse
from plumbing.command import run as run_command
from plumbing.folders import method_of
from plumbing.questions import read_questions


def test_the_command_learns(model, tmp_path):
    clean = INPUTS / "clean.json"
    settings = dict(model=model, train=clean, dev=clean, debias="lm", lr=3e-3, epochs=80)
    done = command("train.py", *flags(settings), cwd=tmp_path)
    assert done.stdout.splitlines()[-1].split()[:4] == ["all", "3", "100.00", "100.00"], done.stderr
    assert "loss=" in done.stderr and "kl=" in done.stderr
    (out,) = tmp_path.glob("runs/full-lm-pg-hc-seed0-*")
    answers = json.loads((out / "predictions.json").read_bytes())
    assert answers == {"a": "1721", "b": "Ilse Brandt", "c": "at dawn"}
    metrics = json.loads((out / "metrics.json").read_bytes())
    assert metrics["loss"][-1] < metrics["loss"][0] / 3
    assert list(metrics["by_sentence"]) == ["1", "2", "3", "4", "5+"]
    assert metrics["config"]["pg"] and metrics["hardware"] and metrics["format_version"] == 3


def test_defaults_are_the_papers():
    s = parse(train.Settings, "", [])
    assert (s.lr, s.warmup, s.epochs, s.batch_size, s.max_length) == (3e-5, 0, 2, 12, 512)
    assert (s.pg, s.hc, s.pos_dropout, s.alpha) == (True, True, 0.2, 2)
    s = parse(train.Settings, "", ["--debias", "rp", "--no-hc"])
    assert (s.pg, s.hc, s.pos_dropout, s.alpha) == (True, False, 0.4, 4)


@pytest.mark.parametrize(
    "line, expected",
    [
        ("", "k1 lm+pg+hc"),
        ("--train mine", "full lineup"),
        ("--train mine --split k2 --debias bp", "k2 bp+pg+hc"),
        ("--recipe fast", "k1 lineup"),
        ("--recipe best", "k1 lineup"),
        ("--recipe fast --debias lm", "k1 lm+pg+hc"),
        ("--debias rp", "k1 rp+pg+hc"),
        *[(f"--debias {name}", f"k1 {name}") for name in ("none", "poe", "move", "lineup")],
        ("--debias none --hc", "k1 none+hc"),
        ("--debias move --pg", "k1 move+pg"),
        ("--debias none --alpha 3", "k1 none+pg"),
    ],
)
def test_a_command_does_what_it_asks_for_and_no_more(line, expected):
    s = parse(train.Settings, "", line.split())
    assert f"{s.split} {method_of(vars(s))}" == expected


@pytest.mark.parametrize(
    "changes, kept", [({"split": None}, 60), ({}, 15), ({"split": None, "train_fraction": 0.5}, 30)]
)
def test_questions_that_are_left_out_are_counted(run, capsys, changes, kept):
    assert run(**changes)["train_questions"] == kept
    assert (f"on {kept} of 60 questions" in capsys.readouterr().err) == (kept < 60)


@pytest.mark.parametrize("hc", [False, True])
def test_a_run_with_hc_says_that_it_loads_only_here(run, capsys, hc):
    run(hc=hc)
    assert ("load only here" in capsys.readouterr().err) == hc


def test_windows_that_a_remedy_leaves_as_they_were_are_counted(run, tmp_path, capsys):
    answers = [{"text": "Ada", "answer_start": 0}]
    texts = ["Ada built it."] * 3 + ["Ada built it. It is old."]
    file = write_lines(
        tmp_path / "x", [dict(question="?", context=t, answers=answers) for t in texts]
    )
    assert run(train=file, debias="lineup")["unchanged"] == {"lineup": [12, 12], "move": [9, 12]}
    said = capsys.readouterr().err
    assert "move left 9 of the 12 windows" in said and "no lineup=100%" in said


@pytest.mark.parametrize("debias, own", [("move", True), ("lineup", False)])
def test_our_remedies_put_the_answer_in_every_sentence(run, monkeypatch, debias, own):
    seen, batch = [], TrainingSet.batch
    monkeypatch.setattr(TrainingSet, "batch", lambda t, ws: seen.extend(ws) or batch(t, ws))
    run(debias=debias, max_steps=12)
    assert {w.example.passage.sentence(w.example.answer)[0] for w in seen} == {0, 1, 2, 3}
    assert {bool(w.example.passage.offsets.any()) for w in seen} == {own}


def test_each_remedy_is_made_of_the_parts_that_it_names():
    parts = {
        name: [f.__name__ for f in (r.borrow, r.rewrite, r.positions, r.mix) if f]
        for name, r in train.REMEDIES.items()
    }
    assert parts == {
        "none": [],
        "rp": ["random_positions"],
        "bp": ["bias_product"],
        "lm": ["LearnedMixin"],
        "poe": ["product_of_experts"],
        "move": ["move"],
        "lineup": ["lineup", "move"],
    }


def test_a_flag_overrules_the_recipe_and_only_ours_are_named_in_a_runs_identity():
    s, fast = train.Settings(recipe="fast", lr=0.5), train.RECIPES["fast"]
    assert (s.lr, s.warmup, s.epochs, s.batch_size) == (0.5, *fast[1:4])
    assert s.deciding()["recipe"] == "fast" and "recipe" not in train.Settings().deciding()


@pytest.mark.parametrize("frozen, learns", [(0, [1, 1, 1, 1]), (0.6, [0, 0, 1, 1])])
def test_frozen_layers_do_not_learn(model, encoder, windows, monkeypatch, frozen, learns):
    """Adam's first step moves a weight by just its rate."""
    monkeypatch.setitem(train.RECIPES, "x", train.Recipe(frozen=frozen))
    t = trainer(model, recipe="x")
    reader = t.model.reader
    parts = [reader.bert.embeddings.token, *(x.up for x in reader.bert.layers), reader.qa_outputs]
    before = [part.weight.clone() for part in parts]
    t.step([encoder.batch(windows)], 0.01)
    moved = [
        (part.weight - old).abs().max().item() for part, old in zip(parts, before, strict=True)
    ]
    assert moved == pytest.approx([0.01 * yes for yes in learns], rel=0.01)
    assert [part.weight.requires_grad for part in parts] == learns


@pytest.mark.parametrize("recipe, same", [("paper", False), ("fast", True)])
def test_only_the_fast_recipe_has_no_dropout(model, encoder, windows, recipe, same):
    t, b = trainer(model, recipe=recipe, debias="none"), encoder.batch(windows)
    assert torch.equal(t.losses(b)[0], t.losses(b)[0]) == same


def test_line_ups_grow_as_the_recipe_says(run, monkeypatch):
    seen, batch = [], TrainingSet.batch
    monkeypatch.setattr(TrainingSet, "batch", lambda t, ws: seen.append(ws) or batch(t, ws))
    monkeypatch.setitem(train.RECIPES, "x", train.Recipe(rivals=(0, 1, 3)))
    run(recipe="x", debias="lineup", max_steps=6)
    sentences = [{len(w.example.passage.bounds) - 1 for w in windows} for windows in seen]
    assert sentences == [{1}, {1}, {2}, {2}, {4}, {4}]


def test_learning_rate():
    rates = [train.learning_rate(train.Settings(lr=1, warmup=0.4), step, 5) for step in range(5)]
    assert rates == pytest.approx([0.5, 1, 1, 2 / 3, 1 / 3])
    assert [train.learning_rate(train.Settings(lr=4), step, 4) for step in range(4)] == [4, 3, 2, 1]


def test_eq_15_adds_alpha_times_the_kl(model, encoder, windows):
    t = trainer(model, alpha=3.0)
    ce, kl = torch.tensor([1.0, 3.0], requires_grad=True), torch.tensor([0.5, 0.25])
    t.model = lambda *_: (ce, kl, None)
    assert t.step([encoder.batch(windows[:2])], 0.1).tolist() == [(2.5 + 3.75) / 2, 0.375]
    assert ce.grad.tolist() == [0.5, 0.5]  # a mean over the step's windows


def test_the_schedules_rate_reaches_adam(run):
    rates = []
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        run(lr=0.004, max_steps=4)
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_adams_first_step_moves_by_the_rate_and_decays_nothing(model, encoder, windows):
    t = trainer(model)
    head, unused = t.model.reader.qa_outputs.weight, t.model.reader.bert.embeddings.position.weight
    before = head.detach().clone(), unused[-1].detach().clone()
    t.step([encoder.batch(windows)], 0.25)
    assert (head - before[0]).abs().median().item() == pytest.approx(0.25, rel=1e-3)
    assert torch.equal(unused[-1], before[1])


@pytest.mark.parametrize("slope, clipped", [([0.3, 0.4], [0.3, 0.4]), ([30.0, 40.0], [0.6, 0.8])])
def test_each_step_starts_from_no_gradient_and_clips_to_1(model, encoder, windows, slope, clipped):
    t, seen = trainer(model), []
    bias = t.model.reader.qa_outputs.bias
    t.model = lambda *_: ((bias @ torch.tensor(slope))[None], torch.zeros(1), None)
    t.adam.register_step_pre_hook(lambda *_: seen.extend(bias.grad.tolist()))
    for _ in range(2):
        t.step([encoder.batch(windows[:1])], 0.1)
    assert seen == pytest.approx(clipped * 2)


def test_fp16_is_clipped_after_its_scale_is_taken_off(model, encoder, windows):
    t, seen = trainer(model, precision="fp16"), []
    bias = t.model.reader.qa_outputs.bias
    t.model = lambda *_: ((bias * torch.tensor([0.3, 0.4])).sum()[None], torch.zeros(1), None)
    t.adam.register_step_pre_hook(lambda *_: seen.extend(bias.grad.tolist()))
    t.step([encoder.batch(windows[:1])], 0.1)
    assert seen == pytest.approx([0.3, 0.4])


def test_dropout_is_on_in_training(model, encoder, windows):
    t, b = trainer(model, pg=False), encoder.batch(windows)
    assert not torch.equal(t.losses(b)[0], t.losses(b)[0])


def test_order_follows_the_seed_and_noise_the_step(encoder, made_up):
    training = TrainingSet(encoder, encoder.examples(read_questions(made_up)[0][:24]))

    def drawn(seed, step):
        drawn = train.draw(train.Settings(seed=seed), training, step)
        return tuple(w.example.id for w in drawn), torch.rand(()).item()

    orders, noises = zip(*(drawn(seed, step) for seed in (0, 1) for step in range(4)), strict=True)
    assert len(set(orders)) == len(set(noises)) == 8 and drawn(0, 2) == (orders[2], noises[2])


def test_every_setting_of_the_method_changes_the_training(run, tmp_path):
    changes = [{"debias": debias} for debias in ("none", "rp", "bp", "lm", "poe", "move", "lineup")]
    changes += [{"pg": False}, {"hc": False}, {"pg_average": True}, {"context_first": True}]
    changes += [{"alpha": 60}, {"pos_dropout": 0.6}, {"seed": 1}, {"split": "k2"}]
    curves = {tuple(run(**c, out=str(tmp_path / str(i)))["loss"]) for i, c in enumerate(changes)}
    assert len(curves) == len(changes)


def test_each_epoch_draws_every_window_once_in_a_new_order(run, monkeypatch):
    drawn, batch = [], Encoder.batch

    def spy(self, windows, prior=None):
        drawn.extend(w.example.id for w in windows if prior is not None)
        return batch(self, windows, prior)

    monkeypatch.setattr(Encoder, "batch", spy)
    assert run(max_steps=None, epochs=2)["steps"] == 8
    assert drawn[:15] != drawn[15:]
    assert sorted(drawn[:15]) == sorted(drawn[15:]) == sorted(map(str, range(0, 60, 4)))


@pytest.mark.parametrize("supervised", [False, True])
def test_micro_batches_add_up_to_the_whole(still_model, encoder, windows, supervised):
    prior, found = np.array([[0.7, 0.3, 0]] * 2), []
    for first, *rest in [windows], [windows[:5], windows[5:]]:
        options = dict(paraphrase_loss="js", paraphrase_supervised=supervised)
        t = trainer(still_model, pos_dropout=0.0, **options)
        t.adam.register_step_pre_hook(lambda *_, t=t: found.append(gradients(t)))
        batches = [paired(encoder, first, {1: [50, 51]}, prior)]
        found.append(t.step(batches + [paired(encoder, part, {}, prior) for part in rest], 1e-3))
    assert_close(found[:2], found[2:])
    assert found[0].norm() <= 1.0001  # clipped


@pytest.mark.parametrize(
    "change, message",
    [
        ({"lr": -1.0}, "--lr"),
        ({"lr": float("nan")}, "--lr"),
        ({"warmup": 100}, "--warmup must be a share"),
        ({"batch_size": 0}, "--batch-size"),
        ({"pos_dropout": 1.0}, "--pos-dropout"),
        ({"train_fraction": 10}, "--train-fraction"),
        ({"max_length": 513}, "above the 512"),
        ({"debias": "hope"}, "--debias must be one of none, rp"),
        ({"split": "k5"}, "leave no question"),
        ({"pg": False, "pg_average": True}, "needs PG"),
        ({"paraphrase_loss": "js"}, "needs --paraphrases"),
        ({"device": "gpu"}, "--device gpu"),
        ({"dev": str(INPUTS / "truncated.json")}, "truncated.json"),
        ({"dev": "absent.json"}, "absent.json"),
        ({"out": str(INPUTS / "clean.json" / "run")}, "clean.json"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(run, base, monkeypatch, change, message):
    monkeypatch.setattr("bert.read_weights", lambda _: pytest.fail("the model was loaded"))
    with pytest.raises((ValueError, OSError), match=message):
        run(**change)
    assert not Path(base["out"]).exists()


def test_a_run_loads_its_model_once(run, monkeypatch):
    monkeypatch.setattr(bert, "load_file", load_file := Mock(wraps=bert.load_file))
    run()
    assert load_file.call_count == 1


def test_a_mistake_is_one_line_and_no_traceback(base):
    done = command("train.py", *flags(base | {"dev": INPUTS / "duplicate-id.json"}))
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "'a'" in done.stderr


def raises(error):
    raise error


@pytest.mark.parametrize(
    "settings, flag", [(train.Settings, "--micro-batch"), (evaluate.Settings, "--batch-size")]
)
@pytest.mark.parametrize(
    "too_large",
    [
        lambda _: torch.empty(2**60, dtype=torch.uint8),
        lambda _: np.empty(2**60, dtype=np.uint8),
        lambda _: raises(torch.OutOfMemoryError()),
        lambda _: raises(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")),
    ],
)
def test_running_out_of_memory_names_the_flag(monkeypatch, settings, flag, too_large):
    monkeypatch.setattr("sys.argv", ["command"] + ["--run=x"] * (settings is evaluate.Settings))
    with pytest.raises(SystemExit, match=f"out of memory: lower {flag}"):
        run_command(too_large, settings, "")
    with pytest.raises(RuntimeError, match="a bug"):
        run_command(lambda _: raises(RuntimeError("a bug")), settings, "")


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for nvidia-smi is a shell script")
def test_the_default_device(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.default_device() == "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for listed, told in ("No devices found.", False), ("GPU 0: GeForce RTX 3060", True):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        assert devices.default_device() == "cpu"
        assert ("cannot use this computer's NVIDIA card" in capsys.readouterr().err) == told


def test_the_owner_of_an_old_card_is_sent_to_another_torch(monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=error))
    with pytest.raises(ValueError, match='cu126 and "torch<2.15"$'):
        devices.pick_device("cuda")
