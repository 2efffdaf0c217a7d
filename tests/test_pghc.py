"""Each equation against a small case worked without the code under test."""

import math

import numpy as np
import pytest
import torch
from conftest import loss_and_gradients, trainer
from torch.testing import assert_close

import pghc
import train
from bert import Layout, load_bert


def log(*p):
    return torch.tensor(p).log()


def test_symmetric_kl():
    forward = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    back = 0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5)
    assert pghc.symmetric_kl(log(0.5, 0.5), log(0.9, 0.1)) == pytest.approx((forward + back) / 2)


def test_views_drop_elements_independently_and_keep_the_mean():
    torch.manual_seed(0)
    one, two, mean = pghc.position_views(torch.ones(200, 100), 0.2, average=True).chunk(3)
    assert one.unique().tolist() == [0, 1.25]
    assert (one == 0).float().mean() == pytest.approx(0.2, abs=0.01)
    assert ((one == 0) & (two == 0)).float().mean() == pytest.approx(0.04, abs=0.01)
    assert (one != 0).any(dim=1).all()  # elements are dropped, not whole vectors
    assert_close(mean, (one + two) / 2)


def test_random_positions_are_sorted_distinct_and_uniform():
    torch.manual_seed(0)
    mask = torch.arange(8) < torch.tensor([3, 8]).repeat(2000)[:, None]
    drawn = pghc.random_positions(mask, 20)
    assert (drawn.diff() > 0)[mask[:, 1:]].all()
    assert_close(
        drawn[::2, :3].flatten().bincount() / 6000, torch.full([20], 0.05), atol=0.01, rtol=0
    )


def test_hierarchical_combination():
    hc = pghc.HierarchicalCombination(2)
    W, b = np.array([[1.0, 2.0], [-1.0, 0.5]]), np.array([0.1, -0.2])
    hc.gate.load_state_dict({"weight": torch.tensor(W), "bias": torch.tensor(b)})
    layers = np.random.default_rng(0).normal(size=(3, 5, 2))  # rows of 3 and 2 tokens
    expected = [
        sum(h[t] / (1 + np.exp(-np.tanh(W @ h[cls] + b))) for h in layers)
        for t, cls in enumerate([0, 0, 0, 3, 3])
    ]
    layout = Layout(torch.tensor([[1, 1, 1], [1, 1, 0]]).bool())
    found = hc(list(torch.tensor(layers).float()), layout.first, layout.row)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-6)


@pytest.mark.parametrize("hc, expected", [(True, (1 + 10) / 2), (False, 10)])
def test_hc_reads_every_layer_and_plain_bert_the_last(model, hc, expected):
    reader, layout = pghc.Reader(load_bert(model), hc), Layout(torch.ones(1, 3, dtype=torch.bool))
    reader.bert.forward = lambda *_: [torch.full((3, 32), value) for value in (1.0, 10.0)]
    if hc:
        torch.nn.init.zeros_(reader.hc.gate.weight)  # every gate is sigmoid(0) = 1/2
    assert reader(None, None, layout)[1].unique().tolist() == [expected]


def test_the_mixins_gate_learns():
    """g = ln 2 makes the odds 2 to 1. The loss's slope is (2/3 - 1) in g, and g's is 1/2."""
    trust, prior = torch.tensor([[0.0, -5.0]], requires_grad=True), torch.tensor([[[1.0, 0.0]]])
    mixed = pghc.learned_mixin(log(0.5, 0.5)[None, None], prior, trust, torch.ones(1, 2).bool())
    (-mixed[0, 0, 0]).backward()
    assert trust.grad[0].tolist() == pytest.approx([-1 / 6, 0])


def test_the_gate_trains_bert_too(still_model, encoder, windows):
    objective = pghc.Objective(pghc.Reader(load_bert(still_model), False), mix=pghc.LearnedMixin)
    torch.nn.init.zeros_(objective.reader.qa_outputs.weight)  # the gate is the only way back
    b = encoder.batch(windows, np.array([[1.0, 0]] * 2))
    objective(b.ids, b.segments, Layout(b.mask), b.labels, b.prior)[0].sum().backward()
    assert objective.reader.bert.layers[0].qkv.weight.grad.abs().max() > 0


def test_three_ways_to_mix_in_the_prior():
    log_p, prior = log(0.2, 0.8, 0.0)[None, None], torch.tensor([[[0.75, 0.25, 0.0]]])

    def check(found, first, second):
        expected = [first / (first + second), second / (first + second), 0]
        assert found.exp().flatten().tolist() == pytest.approx(expected, abs=1e-5)

    check(pghc.bias_product(log_p, prior), 0.2 * math.exp(0.75), 0.8 * math.exp(0.25))
    check(pghc.product_of_experts(log_p, prior), 0.2 * 0.75, 0.8 * 0.25)
    trust, mask = torch.tensor([[-1.0, 2.0, 50.0]]), torch.tensor([[True, True, False]])
    g = math.log(1 + math.exp(2))  # the 50 is on padding
    mixed = pghc.learned_mixin(log_p, prior, trust, mask)
    check(mixed, 0.2 * math.exp(0.75 * g), 0.8 * math.exp(0.25 * g))


@pytest.mark.parametrize("debias", ["none", "bp", "poe", "lm"])
@pytest.mark.parametrize("average", [False, True])
def test_objective_row_by_row(still_model, encoder, windows, debias, average):
    reader = pghc.Reader(load_bert(still_model), hc=True)
    objective = pghc.Objective(reader, None, train.REMEDIES[debias].mix, 0.5, average)
    b, seen = encoder.batch(windows, np.array([[0.7, 0.3, 0], [0.6, 0.4, 0]])), []
    reader.register_forward_hook(lambda _, x, y: seen.extend(y))
    with torch.no_grad():
        reader.qa_outputs.weight.mul_(20)
        ce, kl, _ = objective(b.ids, b.segments, Layout(b.mask), b.labels, b.prior)
    B, lengths = len(windows), b.mask.sum(dim=1).tolist()
    logits, hs = seen[0].double(), seen[1].split(lengths * (3 if average else 2))
    for i, n in enumerate(lengths):
        p, prior = logits[i::B, :, :n].softmax(dim=-1), b.prior[i, :, :n]
        for view in range(len(p)):
            factor = {"none": 1, "bp": prior.exp(), "poe": prior + 1e-6}.get(debias)
            if debias == "lm":
                factor = (1 + objective.mix.trust(hs[i + view * B]).max().exp()) ** prior
            p[view] = p[view] * factor / (p[view] * factor).sum(dim=-1, keepdim=True)
        scored = p[2:] if average else p
        losses = [-view[end, b.labels[i, end]].log().item() for view in scored for end in (0, 1)]
        both = (p[0] * (p[0] / p[1]).log()).sum() + (p[1] * (p[1] / p[0]).log()).sum()
        assert ce[i].item() == pytest.approx(np.mean(losses), rel=1e-4)
        assert kl[i].item() == pytest.approx(both.item() / 4, rel=1e-3) and kl[i] > 0


def test_new_weights_start_as_berts_did():
    torch.manual_seed(0)
    linear = pghc.new_linear(200, 200)
    assert linear.weight.std().item() == pytest.approx(0.02, rel=0.02) and not linear.bias.any()


def test_the_views_get_the_rate_that_was_set_and_train_the_positions(model, encoder, windows):
    t, seen = trainer(model, pos_dropout=0.4), []
    embeddings = t.model.reader.bert.embeddings
    embeddings.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[2]))
    loss_and_gradients(t, encoder.batch(windows))
    assert (seen[0] == 0).float().mean() == pytest.approx(0.4, abs=0.01)
    assert embeddings.position.weight.grad.any() and t.model.reader.hc.gate.weight.grad.any()


@pytest.mark.parametrize("after, odds", [(False, (1, 1 / 2)), (True, (3, 3 / 2))])
def test_the_kl_is_taken_where_it_is_set_to_be_and_moves_both_views(model, after, odds):
    """Two tokens. The views give the first odds of 1 and 1/2, which the prior triples."""
    reader = pghc.Reader(load_bert(model), hc=False)
    logits = log(1.0, 1.0, 1.0, 2.0).view(2, 1, 2).repeat(1, 2, 1).requires_grad_()
    reader.forward = lambda *_: (logits, None)
    objective = pghc.Objective(reader, None, pghc.product_of_experts, 0.2, kl_after_prior=after)
    ids, prior = torch.zeros(1, 2, dtype=torch.long), torch.tensor([[[0.75, 0.25]] * 2])
    kl = objective(ids, ids, Layout(ids == 0), ids, prior)[1]
    p, q = (x / (1 + x) for x in odds)
    assert kl.item() == pytest.approx((p - q) * math.log(2) / 2, rel=1e-4)
    kl.backward()
    assert logits.grad[0, 0, 0] > 0 > logits.grad[1, 0, 0]  # each is drawn towards the other


def test_views_share_their_random_positions(still_model, encoder, windows):
    objective = pghc.Objective(
        pghc.Reader(load_bert(still_model), False), pghc.random_positions, pos_dropout=0.0
    )
    b = encoder.batch(windows)
    first, second = (objective(b.ids, b.segments, Layout(b.mask), b.labels, b.prior) for _ in "12")
    assert first[1].abs().max() < 1e-9
    assert not torch.allclose(first[0], second[0])


def test_a_students_own_mixin_trains_its_own_weights(model, encoder, windows, monkeypatch):
    class OneNumber(torch.nn.Module):
        def __init__(self, hidden_size):
            super().__init__()
            self.g = torch.nn.Parameter(torch.zeros(()))

        def forward(self, log_p, prior, h, layout):
            return pghc.bias_product(log_p, self.g * prior)

    monkeypatch.setitem(train.REMEDIES, "mine", train.Remedy("", mix=OneNumber))
    t = trainer(model, debias="mine")
    t.step([encoder.batch(windows[:1], np.array([[1.0, 0]] * 2))], 0.1)
    assert t.model.mix.g.item() == pytest.approx(0.1, rel=1e-3)  # the prior is right, so it grows
