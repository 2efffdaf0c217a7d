"""The method: how to read an answer off BERT, and how to stop it from cheating by position.

    text -> tokens -> encoder -> [span scores -> loss] -> answer

What this file teaches: if every training answer is in the first sentence, "look at the first
sentence" fits the data as well as reading does, and is easier to learn. There are three ways to
spoil that shortcut without touching the data:

    make position unreliable        random positions; positional generalization (PG)
    read more than the top layer    hierarchical combination (HC)
    give the shortcut away          bias product, learned mixin, product of experts

Each piece works on plain tensors, and the file needs only torch, so it can be copied alone.
`Objective`, at the end, joins the pieces. Equation numbers are those of the PLM-PGHC paper
(doi 10.3233/JIFS-233029); eq. 1 is in bert.py and eq. 15 in train.py.

Shapes:  B rows    L the longest row    T real tokens    D hidden size    V views of a row
         An axis of 2 is always (start of the answer, end of the answer).
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from bert import Bert, Layout

# This lets `from pghc.ask import load` find the file beside this one. A copy can leave it out.
__path__ = [str(Path(__file__).parent)]

# The logit of a token that cannot be chosen. Its probability is exactly 0 in fp32, and unlike
# -inf it can be subtracted from itself, as the KL does.
NEVER = -1e4


def new_linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A layer that starts as BERT's own did: weights from N(0, 0.02^2), biases at zero."""
    linear = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(linear.weight, std=0.02)
    if bias:
        nn.init.zeros_(linear.bias)
    return linear


# ---- Make position unreliable ----


def random_positions(mask: Tensor, positions: int = 512) -> Tensor:
    """A row of n tokens gets n distinct position ids, sorted: order survives, place does not.

    0 1 2 3 might become 40 41 297 463. `mask` (B, L) is True on real tokens; the ids are (B, L).
    This departs from the paper, which says that it draws 384 ids whatever the row's length.
    """
    B, L = mask.shape
    # Sorting random numbers shuffles the ids; the first L of a shuffle are a sample.
    shuffled = torch.rand(B, positions, device=mask.device).argsort(dim=-1)  # (B, positions)
    # Padding takes the last id, so that sorting leaves it at the end of its row.
    drawn = shuffled[:, :L].masked_fill(~mask, positions - 1)  # (B, L)
    return drawn.sort(dim=-1).values


def position_views(e_pos: Tensor, p: float, average: bool = False) -> Tensor:
    """PG: two copies of the position vectors, each with its own elements dropped.

    The words stay whole while their places blur. Dropout scales up what it keeps, so a view
    equals e_pos on average, and evaluation can use e_pos itself. The views are stacked along
    the first axis, (T, D) -> (VT, D), to go through the model as one doubled batch.

    The paper feeds the encoder the mean of the two (eq. 6-7), but one pass cannot give two
    distributions. So we depart from it, unless `average` asks for that mean as a third view.
    """
    # Eq. 2:  E = e_token + e_seg + dropout_p(e_pos), once for each view
    views = [F.dropout(e_pos, p), F.dropout(e_pos, p)]
    if average:
        # Eq. 6:  e*_pos = (dropout_p(e_pos) + dropout_p(e_pos)) / 2
        e_star = (views[0] + views[1]) / 2
        # Eq. 7:  E* = e_token + e_seg + e*_pos, which is a third view
        views.append(e_star)
    return torch.cat(views)


def symmetric_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """How far apart two distributions over the last axis are, whichever comes first.

    A model that answers by position gives two views two different answers, and pays here.
    """
    # Eq. 3:  KL(P1 || P2) = sum P1 (log P1 - log P2)
    # Eq. 4:  KL(P2 || P1) = sum P2 (log P2 - log P1), so one product gives the sum of the two
    both = ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(dim=-1)
    # Eq. 5:  L_KL = (KL(P1 || P2) + KL(P2 || P1)) / 2
    return both / 2


# ---- Read more than the top layer ----


class HierarchicalCombination(nn.Module):
    """HC: a gated sum of all the layers' outputs, in place of the last one alone.

    The paper's reason is that the layers hold meaning of different grain, so the last one alone
    leaves some of it out.
    """

    def __init__(self, hidden_size: int):
        super().__init__()
        self.gate = new_linear(hidden_size, hidden_size)  # W1 and b1, shared by the layers

    def forward(self, layers: list[Tensor], first: Tensor, row: Tensor) -> Tensor:
        """`layers` are (T, D); `first` (B,) finds each row's [CLS], `row` (T,) a token's row."""
        # Eq. 8:  h_i is the output of layer i, and h_i[CLS] stands for its whole row
        h = torch.stack(layers)  # (layers, T, D)
        cls = h.index_select(1, first)  # (layers, B, D)
        # Eq. 9:  c_i = tanh(W1 h_i[CLS] + b1)
        c = torch.tanh(self.gate(cls).float())  # (layers, B, D)
        # Eq. 10:  w_i = sigmoid(c_i), one gate for each channel, the same for all tokens of a row.
        # tanh keeps a gate between 0.27 and 0.73, so no layer is ever switched off.
        w = torch.sigmoid(c).index_select(1, row)  # (layers, T, D)
        # Eq. 11:  h_c = sum_i w_i * h_i
        return (w * h).sum(dim=0)  # (T, D)


# ---- Give the shortcut away ----
#
# prior (B, 2, L) is the share of training answers that start, or end, in each token's sentence.
# It is a "model" that knows position and nothing else. Training scores the two together, so
# BERT gains nothing by learning what the prior already says. Evaluation drops the prior.
# Each function takes BERT's log-probabilities (B, 2, L), and returns those of the pair. A way to
# mix that has weights of its own is a module, like LearnedMixin, and is given BERT's vectors too.

Mix = Callable[[Tensor, Tensor], Tensor] | type[nn.Module]


def bias_product(log_p: Tensor, prior: Tensor) -> Tensor:
    """The published baseline adds the prior itself, at most 1, which barely moves a softmax."""
    return F.log_softmax(log_p + prior, dim=-1)


def learned_mixin(log_p: Tensor, prior: Tensor, trust: Tensor, mask: Tensor) -> Tensor:
    """The model sets the prior's strength g for each question, and can make it far above 1.

    `trust` (B, L) is w . h_t, a learned score for each token; `mask` is True on real tokens.
    """
    highest = trust.masked_fill(~mask, NEVER).amax(dim=-1)  # (B,)
    g = F.softplus(highest)  # never negative: the prior can be ignored, but not turned around
    return F.log_softmax(log_p + g[:, None, None] * prior, dim=-1)


class LearnedMixin(nn.Module):
    """`learned_mixin`, with the weights that its gate learns. To try a variant, subclass this."""

    def __init__(self, hidden_size: int):
        super().__init__()
        self.trust = new_linear(hidden_size, 1, bias=False)  # w

    def forward(self, log_p: Tensor, prior: Tensor, h: Tensor, layout: "Layout") -> Tensor:
        """`h` (T, D) is what the span head read."""
        trust = layout.pad(self.trust(h)[:, 0])  # (B, L)
        return learned_mixin(log_p, prior, trust, layout.mask)


def product_of_experts(log_p: Tensor, prior: Tensor, eps: float = 1e-6) -> Tensor:
    """Ours, not the paper's: to multiply two distributions, add the *log* of the prior.

    Sentences that never hold an answer drop out of the softmax, so BERT is never taught that
    they are wrong. It learns only to pick the right words within a sentence.
    """
    return F.log_softmax(log_p + torch.log(prior + eps), dim=-1)


# ---- The model, and what it is trained to minimise ----


class Reader(nn.Module):
    """BERT, HC if wanted, and the span head: all that is needed to answer a question.

    An answer is a span of the context. So the head gives each token two scores: for being the
    answer's first token, and for being its last.
    """

    def __init__(self, bert: "Bert", hc: bool):
        super().__init__()
        self.bert = bert
        self.hc = HierarchicalCombination(bert.config.hidden_size) if hc else None
        self.qa_outputs = new_linear(bert.config.hidden_size, 2)  # W2 and b2

    def forward(
        self, ids: Tensor, segments: Tensor, layout: "Layout", e_pos: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The span logits (B, 2, L), and the vectors (T, D) that they were read from."""
        layers = self.bert(ids, segments, layout, e_pos)
        h = self.hc(layers, layout.first, layout.row) if self.hc else layers[-1]  # (T, D)
        # From here on all is fp32: bf16 would round a logit of 10 to the nearest 1/16.
        h = h.float()
        with torch.autocast(h.device.type, enabled=False):
            # Eq. 12:  h_o = W2 h_c + b2. Eq. 13 adds a linear map, but two in a row are one.
            packed = self.qa_outputs(h)  # (T, 2)
        logits = layout.pad(packed).transpose(1, 2)  # (B, 2, L)
        return logits.masked_fill(~layout.mask[:, None], NEVER), h


class Objective(nn.Module):
    """Everything that exists in training only: position noise, the prior, and the losses."""

    def __init__(
        self,
        reader: Reader,
        positions: Callable[[Tensor, int], Tensor] | None = None,  # such as random_positions
        mix: Mix | None = None,  # such as bias_product, or LearnedMixin
        pos_dropout: float | None = None,  # PG's p, or None for no PG
        average: bool = False,  # add the view of eq. 6-7
        kl_after_prior: bool = True,
    ):
        super().__init__()
        self.reader = reader
        self.positions = positions
        self.mix = mix(reader.bert.config.hidden_size) if isinstance(mix, type) else mix
        self.pos_dropout = pos_dropout
        self.average = average
        self.kl_after_prior = kl_after_prior

    def forward(
        self, ids: Tensor, segments: Tensor, layout: "Layout", labels: Tensor, prior: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """L_CE (B,), L_KL (B,), and the model's own log-probabilities (V, B, 2, L)."""
        bert = self.reader.bert
        B = len(ids)

        # 1. Positions. PG's views share one draw of ids, so that they differ by dropout alone.
        position_ids = None
        if self.positions:
            position_ids = self.positions(layout.mask, bert.config.max_position_embeddings)
        e_pos = bert.position_vectors(layout, position_ids)  # (T, D)
        V = 1
        if self.pos_dropout is not None:
            V = 3 if self.average else 2
            e_pos = position_views(e_pos, self.pos_dropout, self.average)  # (VT, D)
            layout = layout.repeat(V)

        # 2. One pass over all the views. The softmax runs along a row: which token is the start?
        logits, h = self.reader(ids.repeat(V, 1), segments.repeat(V, 1), layout, e_pos)
        # Eq. 13:  P(start), P(end) = softmax(logits)
        log_p = F.log_softmax(logits, dim=-1)  # (VB, 2, L)

        # 3. Mix in the prior.
        mixed = log_p
        if isinstance(self.mix, nn.Module):
            with torch.autocast(h.device.type, enabled=False):  # in fp32, like the span head
                mixed = self.mix(log_p, prior.repeat(V, 1, 1), h, layout)
        elif self.mix:
            mixed = self.mix(log_p, prior.repeat(V, 1, 1))

        # 4. The cross-entropy.
        at_labels = mixed.gather(-1, labels.repeat(V, 1)[..., None]).view(V, B, 2)
        # Eq. 14:  L_CE = -(log P(true start) + log P(true end))
        # We depart from it by halving the sum, as Ko's code does, and halve the KL to match.
        ce = -at_labels.mean(dim=-1)  # (V, B)
        ce = ce[2] if V == 3 else ce.mean(dim=0)  # the averaged view, if any, carries it alone

        # 5. The KL between the first two views, as a mean over start and end. It compares what
        # the cross-entropy saw. Taken before the prior, it would also charge for being sure in
        # sentences that no label rewards, which brings the bias back: see docs/results.md.
        views = log_p.unflatten(0, (V, B))
        kl = torch.zeros_like(ce)
        if V > 1:
            compared = mixed.unflatten(0, (V, B)) if self.kl_after_prior else views
            kl = symmetric_kl(compared[0], compared[1]).mean(dim=-1)
        return ce, kl, views
