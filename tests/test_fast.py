"""The fast paths against the plain one."""

import numpy as np
import pytest
import torch
from conftest import gradients, trainer
from torch.testing import assert_close

import fast
from bert import Attention, Layout

PRIOR = np.array([[0.7, 0.3, 0]] * 2)
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def plain(monkeypatch):
    def build(*arguments, **changes):
        with monkeypatch.context() as patch:
            patch.setattr(fast, "accelerate", lambda *_: None)
            return trainer(*arguments, **changes)

    return build


def loss_and_gradients(t, batch):
    torch.manual_seed(1)
    return (t.graphed or t.backward)(batch, len(batch.ids)).cpu(), gradients(t)


def test_cpu_path(still_model, encoder, windows, plain):
    b, quick = encoder.batch(windows, PRIOR), trainer(still_model)
    assert isinstance(quick.model.reader.bert.layers[0].attention, fast.RowAttention)
    assert_close(loss_and_gradients(quick, b), loss_and_gradients(plain(still_model), b))


def test_dropout_has_the_right_rate_scale_and_gradient():
    torch.manual_seed(0)
    x = torch.ones(333, 1001, requires_grad=True)
    y = fast.dropout(x, 0.1)
    y.sum().backward()
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.9], rel=1e-4)
    for lane in range(4):  # the four parts of one 64-bit draw
        assert (y.flatten()[lane::4] == 0).float().mean() == pytest.approx(0.1, abs=0.004)
    assert torch.equal(x.grad, y) and not torch.equal(y, fast.dropout(x, 0.1))


@pytest.mark.parametrize("kind", [Attention, fast.RowAttention])
def test_attention_keeps_its_dropout(kind):
    torch.manual_seed(0)
    qkv = torch.cat([torch.zeros(400, 4), torch.ones(400, 2)], dim=1)  # even weights, values of 1
    mixed = kind(2, 0.1)(qkv, Layout(torch.ones(4, 100, dtype=torch.bool)))
    assert mixed.mean() == pytest.approx(1, abs=0.01)
    assert mixed.std() == pytest.approx((0.1 / 0.9 / 100) ** 0.5, rel=0.1)


def test_rounded_shapes_change_nothing(still_model, encoder, windows, plain):
    b = encoder.batch(windows, PRIOR)
    rounded = fast.round_up(b, 512)
    assert rounded.ids.shape[1] == 128 and len(rounded.slots) == 768 > len(b.slots)
    assert_close(
        *(loss_and_gradients(plain(still_model, pos_dropout=0.0), x) for x in (b, rounded))
    )


def test_a_pass_never_reads_a_value_back(still_model, encoder, windows, plain):
    """Meta tensors have no values, so whatever would make a GPU wait raises an error here."""
    windows[1] = windows[1]._replace(example=windows[1].example._replace(paraphrase=[50, 51]))
    b, meta = encoder.batch(windows, PRIOR), torch.device("meta")
    for debias in "lm", "rp":
        t = plain(still_model, debias=debias, paraphrases="x", paraphrase_loss="js")
        t.model.to(meta)
        t.device = meta
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
            assert t.backward(b, 7).is_meta


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rehearsed_on_the_cpu(
    still_model, encoder, windows, plain, monkeypatch, dtype
):
    b, found = encoder.batch(windows, PRIOR), []
    for precision in torch.float32, dtype:
        monkeypatch.setattr(fast, "precision", lambda _, precision=precision: precision)
        t = plain(still_model)
        assert t.scaler.is_enabled() == (precision == torch.float16)
        losses = torch.stack([t.step([b], 3e-3)[0] for _ in range(12)])
        assert losses.dtype == torch.float32 and losses[-1] < 0.9 * losses[0]
        found.append(losses)
    assert_close(found[0][0], found[1][0], rtol=0.01, atol=0)


@gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_gpu_path(still_model, encoder, windows, plain, monkeypatch, graphs):
    monkeypatch.setattr(fast, "precision", lambda _: torch.float32)
    reference = plain(still_model, pos_dropout=0.0)
    t = trainer(still_model, torch.device("cuda"), pos_dropout=0.0, cuda_graphs=graphs)
    for part in windows, windows[::-1], windows[:2], windows:  # record, replay, record, replay
        b = encoder.batch(part, PRIOR)
        assert_close(
            loss_and_gradients(t, b), loss_and_gradients(reference, b), atol=1e-4, rtol=1e-3
        )
        for each in t, reference:
            each.adam.zero_grad(set_to_none=False)


@gpu
def test_dropout_differs_between_replays(model, encoder, windows):
    t, b = trainer(model, torch.device("cuda"), cuda_graphs=True), encoder.batch(windows, PRIOR)
    assert len({t.step([b], lr=0.0)[0].item() for _ in range(4)}) == 4
    assert len(t.graphed.graphs) == 1
