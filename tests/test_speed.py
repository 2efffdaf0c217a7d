"""The fast paths against the plain one."""

import copy
import os
import random
import statistics
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import command, flags, loss_and_gradients, paired, trainer, write_lines
from torch.testing import assert_close

import ask
import audit
import bert
import demo
import evaluate
from bert import Attention, Layout
from plumbing import devices
from plumbing.command import parse

PRIOR = np.array([[0.7, 0.3, 0]] * 2)
CUDA = torch.device("cuda")
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_cpu_gets_the_faster_dropout(model):
    found = [type(m) for m in trainer(model).model.modules() if isinstance(m, torch.nn.Dropout)]
    assert found == [devices.CpuDropout] * 5


def test_a_copy_of_a_reader_is_its_own(model, encoder, windows):
    original, b = trainer(model).model.reader, encoder.batch(windows)
    teacher = copy.deepcopy(original).eval()
    one, two = (teacher(b.ids, b.segments, Layout(b.mask))[0] for _ in "12")
    assert original.training and torch.equal(one, two)


@pytest.mark.parametrize("script", [evaluate, audit, ask])
def test_every_command_keeps_few_kernels(script, qa_model, made_up, monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setattr(devices, "best_precision", lambda _: "fp32")
    monkeypatch.setattr(devices, "default_device", lambda: "cpu")
    line = [qa_model, "?", "Ada."] if script is ask else ["--run", qa_model, "--dev", made_up]
    script.main(parse(script.Settings, "", line))
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "0"


@pytest.mark.parametrize("longest", [512, 125])
def test_the_few_shapes_for_mps_change_no_loss(still_model, encoder, windows, monkeypatch, longest):
    def all_rows(self, qkv, layout):  # as on any device but the CPU
        return bert.attend_to_all_rows(qkv.unflatten(-1, (3, 2, -1)), layout, 0.0).flatten(1)

    monkeypatch.setattr(Attention, "forward", all_rows)
    b = paired(encoder, windows, {1: [50, 51]}, PRIOR)
    rounded = devices.in_few_shapes(b, longest)
    assert rounded.ids.shape[1] == min(128, longest) > b.ids.shape[1]
    assert len(rounded.slots) % 256 == 0 < len(b.slots) % 256
    options = dict(pos_dropout=0.0, paraphrase_loss="js")
    assert_close(*(loss_and_gradients(trainer(still_model, **options), x) for x in (b, rounded)))


def test_mps_takes_four_windows_a_pass():
    cases = [("mps", 12, None), ("mps", 2, None), ("mps", 12, 6), ("cpu", 12, None)]
    assert [devices.pass_size(torch.device(d), *sizes) for d, *sizes in cases] == [4, 2, 6, 12]


def test_a_run_in_fp32_keeps_no_kernels(base):
    """oneDNN's own log says whether a kernel was found in its cache. The two layers share one."""
    capacity, logs = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", []
    env = {k: v for k, v in os.environ.items() if k != capacity} | {"ONEDNN_VERBOSE": "2"}
    for chosen in {capacity: "1024"}, {}:
        line = flags(base | {"out": base["out"] + str(len(logs))})
        logs.append(command("train.py", *line, "--fp32", env=env | chosen, check=True).stdout)
        if "cache_hit" not in logs[0]:
            pytest.skip("this build of torch does not use oneDNN")
    assert "cache_miss" in logs[1] and "cache_hit" not in logs[1]


@pytest.mark.skipif(devices.best_precision(torch.device("cpu")) != "bf16", reason="needs bf16")
def test_a_run_in_bf16_keeps_the_kernels_of_one_pass_and_forgets_older_ones(base, tmp_path):
    rng = random.Random(0)
    rows = [demo.make_up(rng, i, 0) for i in range(120)]
    for i, row in enumerate(rows):
        row["context"] += " the" * i  # a new length needs new kernels
    base["train"] = write_lines(tmp_path / "lengths.jsonl", rows)
    caches = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
    env = {k: v for k, v in os.environ.items() if k not in caches} | {"ONEDNN_VERBOSE": "2"}
    line = flags(base | {"batch_size": 24, "max_steps": 10})
    log = command("train.py", *line, env=env, check=True).stdout.splitlines()
    # A line ends in the time taken; what comes before it names the kernel.
    made = [line.rpartition(",")[0] for line in log if "create:cache_miss" in line]
    # A row's kernels are compiled once in each of the two epochs, not once for each layer.
    times = Counter(kernel for kernel in made if ",matmul," in kernel)
    assert statistics.median(times.values()) == 2


def test_dropout_has_the_right_rate_scale_and_gradient():
    torch.manual_seed(0)
    x = torch.ones(333, 1001, requires_grad=True)
    y = devices.CpuDropout(0.1)(x)
    y.sum().backward()
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    for lane in range(4):  # the four parts of one 64-bit draw
        assert (y.flatten()[lane::4] == 0).float().mean() == pytest.approx(0.1, abs=0.004)
    assert torch.equal(x.grad, y) and not torch.equal(y, devices.CpuDropout(0.1)(x))


@pytest.mark.parametrize("all_rows", [False, True])
def test_attention_keeps_its_dropout(all_rows):
    torch.manual_seed(0)
    qkv = torch.cat([torch.zeros(400, 4), torch.ones(400, 2)], dim=1)  # even weights, values of 1
    layout = Layout(torch.ones(4, 100, dtype=torch.bool))
    mixed = Attention(2, 0.1)(qkv, layout)
    if all_rows:
        mixed = bert.attend_to_all_rows(qkv.view(400, 3, 2, 1), layout, 0.1)
    assert mixed.mean() == pytest.approx(1, abs=0.01)
    assert mixed.std() == pytest.approx((0.1 / 0.9 / 100) ** 0.5, rel=0.1)


@pytest.mark.parametrize("debias", ["lm", "rp"])
def test_a_pass_never_reads_a_value_back(model, encoder, windows, monkeypatch, debias):
    """Meta tensors have no values, so whatever would make a GPU wait raises an error here."""
    t, meta = trainer(model, quick=False, debias=debias, paraphrase_loss="js"), torch.device("meta")
    t.model.to(meta)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    t.losses(paired(encoder, windows, {1: [50, 51]}, PRIOR).to(meta))[0].sum().backward()
    assert all(p.grad.is_meta for p in t.model.parameters())


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_half_precision_learns_and_keeps_fp32_state(still_model, encoder, windows, half):
    b, found = encoder.batch(windows, PRIOR), []
    for precision in "fp32", half:
        t, products = trainer(still_model, precision=precision), set()
        up = t.model.reader.bert.layers[0].up
        up.register_forward_hook(lambda _, x, y, products=products: products.add(y.dtype))
        assert t.scaler.is_enabled() == (precision == "fp16")
        losses = torch.stack([t.step([b], 3e-3)[0] for _ in range(12)])
        assert products == {devices.DTYPES[precision]} and losses[-1] < 0.9 * losses[0]
        kept = [losses, *t.parameters, *t.adam.state[up.weight].values()]
        assert {tensor.dtype for tensor in kept} == {torch.float32}
        found.append(losses)
    assert_close(found[0][0], found[1][0], rtol=0.01, atol=0)


@gpu
@pytest.mark.parametrize("precision, error", [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
def test_gpu_gradients(still_model, encoder, windows, precision, error):
    b = encoder.batch(windows, PRIOR)
    loss, wanted = loss_and_gradients(trainer(still_model, pos_dropout=0.0), b)
    t = trainer(still_model, CUDA, precision, pos_dropout=0.0)
    t.scaler = torch.amp.GradScaler(init_scale=256)
    found_loss, found = loss_and_gradients(t, b)
    assert found_loss == pytest.approx(loss, rel=error)
    assert (found / 256 - wanted).norm() < error * wanted.norm()
