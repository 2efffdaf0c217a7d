"""BERT by hand: token ids in, one vector for each token and layer out.

    text -> tokens -> [encoder] -> span scores -> loss -> answer

What this file teaches: attention treats its input as a set. All that BERT knows of word order is
one vector for each position, added at the very start. That is the door by which position bias
comes in, so here the caller can put other vectors in their place.

It needs torch and safetensors, and nothing else of this project:

    bert = load_bert("a folder with config.json and model.safetensors")
    layers = bert(ids, segments, Layout(mask))

Shapes:  B rows in a batch    L the longest row    n one row's length    T real tokens in the batch
         D hidden size        H attention heads    d = D / H
"""

import json
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn


@dataclass
class Config:
    """The size of a BERT, under the names that config.json uses. The comments give BERT-base's."""

    vocab_size: int  # 30,522 word pieces
    hidden_size: int  # D = 768
    num_hidden_layers: int  # 12
    num_attention_heads: int  # H = 12
    intermediate_size: int  # 3,072, inside the feed-forward network
    max_position_embeddings: int = 512  # no row can be longer
    type_vocab_size: int = 2  # the first text of a row, and the second
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    layer_norm_eps: float = 1e-12


class Layout:
    """Where the real tokens of a padded batch are, so that nothing is spent on the rest.

    Rows differ in length, and a random batch of SQuAD is nearly half padding. Only attention
    cares which row a token is in; every other layer treats each token alone. So the encoder
    works on the real tokens, packed end to end:

        grid (B, L)     a a a a      pack ->     packed (T,)    a a a a b b c c c
                        b b . .                  slots          0 1 2 3 4 5 8 9 10
                        c c c .      <- pad      row            0 0 0 0 1 1 2 2 2
                                                 first          0       4   6
    """

    def __init__(self, mask: Tensor, slots: Tensor | None = None):
        B, L = mask.shape
        self.mask = mask  # (B, L): True on real tokens, which come first in each row
        # Finding the slots would make the CPU wait for a GPU, so a batch brings its own.
        self.slots = mask.flatten().nonzero()[:, 0] if slots is None else slots  # (T,)
        self.row = self.slots // L  # (T,)
        self.first = torch.searchsorted(self.row, torch.arange(B, device=mask.device))  # (B,)
        self.lengths = mask.sum(dim=1)  # (B,)

    def pack(self, grid: Tensor) -> Tensor:
        """(B, L, ...) -> (T, ...)"""
        return grid.flatten(0, 1).index_select(0, self.slots)

    def pad(self, packed: Tensor) -> Tensor:
        """(T, ...) -> (B, L, ...), with zeros in the gaps."""
        grid = packed.new_zeros(self.mask.numel(), *packed.shape[1:])  # (B * L, ...)
        grid[self.slots] = packed
        return grid.unflatten(0, self.mask.shape)

    def repeat(self, copies: int) -> "Layout":
        """The layout of several copies of this batch, one below the other."""
        slots = torch.cat([self.slots + i * self.mask.numel() for i in range(copies)])
        return Layout(self.mask.repeat(copies, 1), slots)


class Embeddings(nn.Module):
    """What a token is, which text it is in, and where it stands: three learned vectors, added."""

    def __init__(self, c: Config):
        super().__init__()
        self.token = nn.Embedding(c.vocab_size, c.hidden_size, padding_idx=0)
        self.segment = nn.Embedding(c.type_vocab_size, c.hidden_size)
        self.position = nn.Embedding(c.max_position_embeddings, c.hidden_size)
        self.norm = nn.LayerNorm(c.hidden_size, c.layer_norm_eps)
        # On a CPU, train.py gives every nn.Dropout a faster source of random bits.
        self.dropout = nn.Dropout(c.hidden_dropout_prob)

    def forward(self, ids: Tensor, segments: Tensor, e_pos: Tensor) -> Tensor:
        """`e_pos` is an argument, not looked up here, because the remedies tamper with it."""
        # Eq. 1:  E = e_token + e_seg + e_pos
        E = self.token(ids) + self.segment(segments) + e_pos  # (T, D)
        return self.dropout(self.norm(E))


class Attention(nn.Module):
    """Each token takes a weighted mean of the values in its row.

    A token's query says what it looks for, its key what it has to offer, and its value what it
    hands over when chosen. Each head does this on its own d of the D channels, so that one head
    can match the question's words while another follows the grammar.
    """

    def __init__(self, heads: int, p: float):
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(p)

    def forward(self, qkv: Tensor, layout: Layout) -> Tensor:
        """(T, 3D) queries, keys and values -> (T, D)"""
        qkv = qkv.unflatten(-1, (3, self.heads, -1))  # (T, 3, H, d)
        if qkv.device.type != "cpu":
            # A GPU would sit idle on one row at a time. A test holds the two ways equal.
            p = self.dropout.p if self.training else 0.0
            return attend_to_all_rows(qkv, layout, p).flatten(1)
        rows = [self.attend(row) for row in qkv.split(layout.lengths.tolist())]
        return torch.cat(rows).flatten(1)  # the heads, side by side again

    def attend(self, row: Tensor) -> Tensor:
        """One row, (n, 3, H, d) -> (n, H, d). It has no padding, so it needs no mask."""
        q, k, v = (part.transpose(0, 1) for part in row.unbind(dim=1))  # (H, n, d) each
        if not self.training:  # with no dropout, PyTorch has the lines below as one faster call
            return F.scaled_dot_product_attention(q[None], k[None], v[None])[0].transpose(0, 1)
        # A sum of d products grows like sqrt(d). Unscaled, it would push the softmax to 0 and 1.
        d = q.shape[-1]
        scores = (q * d**-0.5) @ k.mT  # (H, n, n): how well token i's query fits token j's key
        weights = torch.softmax(scores, dim=-1, dtype=torch.float32)  # for each i, they sum to 1
        mixed = self.dropout(weights.to(v.dtype)) @ v  # (H, n, d)
        return mixed.transpose(0, 1)


class Layer(nn.Module):
    """Attention lets the tokens talk; then a small network lets each think on its own."""

    def __init__(self, c: Config):
        super().__init__()
        D = c.hidden_size
        self.qkv = nn.Linear(D, 3 * D)  # one large product is faster than three small ones
        self.attention = Attention(c.num_attention_heads, c.attention_probs_dropout_prob)
        self.merge = nn.Linear(D, D)  # mixes what the heads found
        self.norm1 = nn.LayerNorm(D, c.layer_norm_eps)
        self.up = nn.Linear(D, c.intermediate_size)
        self.down = nn.Linear(c.intermediate_size, D)
        self.norm2 = nn.LayerNorm(D, c.layer_norm_eps)
        self.dropout = nn.Dropout(c.hidden_dropout_prob)

    def forward(self, h: Tensor, layout: Layout) -> Tensor:
        # Each half is added to its input, so it need only learn a correction, and gradients have
        # a straight way down. BERT normalises after the sum; most later models do so before.
        heard = self.merge(self.attention(self.qkv(h), layout))  # (T, D)
        h = self.norm1(h + self.dropout(heard))
        thought = self.down(F.gelu(self.up(h)))  # (T, D) -> (T, 4D) -> (T, D)
        return self.norm2(h + self.dropout(thought))


class Bert(nn.Module):
    """The embeddings and a stack of layers. It answers nothing yet: see Reader in pghc.py."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def position_vectors(self, layout: Layout, position_ids: Tensor | None = None) -> Tensor:
        """e_pos, (T, D), for position ids of shape (B, L); by default 0, 1, 2... in each row."""
        if position_ids is None:
            L = layout.mask.shape[1]
            return self.embeddings.position(layout.slots % L)
        return self.embeddings.position(layout.pack(position_ids))

    def forward(
        self, ids: Tensor, segments: Tensor, layout: Layout, e_pos: Tensor | None = None
    ) -> list[Tensor]:
        """(B, L) ids and segments -> every layer's output, since one remedy reads them all."""
        if e_pos is None:
            e_pos = self.position_vectors(layout)
        h = self.embeddings(layout.pack(ids), layout.pack(segments), e_pos)  # (T, D)
        outputs = []
        for layer in self.layers:
            h = layer(h, layout)  # (T, D)
            outputs.append(h)
        return outputs


# ---- The model ends here. Next, what Attention.attend computes, in one call for a GPU. ----


def attend_to_all_rows(qkv: Tensor, layout: Layout, p: float) -> Tensor:
    """(T, 3, H, d) -> (T, H, d). This needs the grid back, and a mask to hide its padding."""
    q, k, v = layout.pad(qkv).permute(2, 0, 3, 1, 4)  # (B, H, L, d) each
    mixed = F.scaled_dot_product_attention(q, k, v, layout.mask[:, None, None, :], p)
    return layout.pack(mixed.transpose(1, 2))


# ---- Pretrained weights, from Hugging Face's files ----

# Our name for a module -> theirs. Several of theirs are stacked to make one of ours.
NAMES = {
    "token": ["word_embeddings"],
    "segment": ["token_type_embeddings"],
    "position": ["position_embeddings"],
    "norm": ["LayerNorm"],
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "merge": ["attention.output.dense"],
    "norm1": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "norm2": ["output.LayerNorm"],
}


def to_hugging_face(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A Bert's tensors under their names. These are views: writing to one writes to ours."""
    renamed = {}
    for name, tensor in state.items():
        # "layers.3.qkv.bias" -> "encoder.layer.3", "qkv", "bias"
        place, module, kind = name.replace("layers.", "encoder.layer.").rsplit(".", 2)
        parts = tensor.chunk(len(NAMES[module]))
        for theirs, part in zip(NAMES[module], parts, strict=True):
            renamed[f"{place}.{theirs}.{kind}"] = part
    return renamed


def parse_config(raw: dict, source: str) -> Config:
    """Refuse look-alikes here: their weights might load, and then give wrong answers."""
    supported: dict[str, list] = {
        "model_type": ["bert", "bert-hc"],  # "bert-hc" is a run of ours with HC; see pghc.py
        "hidden_act": ["gelu"],
        "position_embedding_type": ["absolute"],
        "is_decoder": [False],
    }
    for key, allowed in supported.items():
        if raw.get(key, allowed[0]) not in allowed:
            raise ValueError(f"{source} is not BERT: its {key} is {raw[key]!r}, not {allowed[0]!r}")
    values = {f.name: raw.get(f.name, f.default) for f in fields(Config)}
    for f in fields(Config):
        if values[f.name] is MISSING or type(values[f.name]) not in (int, f.type):
            raise ValueError(f"{source}: config.json needs a number for {f.name}")
    config = Config(**values)
    if config.type_vocab_size < 2:
        raise ValueError(f"{source}: its type_vocab_size must be 2, for a question and a context")
    if config.num_attention_heads < 1 or config.hidden_size % config.num_attention_heads:
        raise ValueError(f"{source}: its num_attention_heads does not divide its hidden_size")
    return config


def weight_files(folder: Path) -> list[Path]:
    """One file; or, for a large model, the shards that its index names."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    try:
        shards = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({folder / Path(shard).name for shard in shards})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{index} is damaged: it needs a weight_map") from None


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Published BERTs spell their keys in several ways; return one spelling."""
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            weights |= load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    return {
        key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for key, tensor in weights.items()
    }


def fill(targets: dict[str, Tensor], weights: dict[str, Tensor], source: str) -> None:
    """Copy weights into every target. One left at its random start would fail in silence."""
    for name, target in targets.items():
        if name not in weights:
            raise ValueError(f"{source}: the weight {name} is missing")
        if weights[name].shape != target.shape:
            found, wanted = tuple(weights[name].shape), tuple(target.shape)
            raise ValueError(f"{source}: the weight {name} has shape {found}, not {wanted}")
        target.copy_(weights[name])


def pretrained(bert: Bert, weights: dict[str, Tensor], source: str) -> Bert:
    """Give a Bert these weights. Heads from pretraining are left behind, but no layer may be."""
    targets = to_hugging_face(bert.state_dict())
    fill(targets, weights, source)
    for key in weights:
        if key.startswith("encoder.") and key not in targets:
            raise ValueError(f"{source}: config.json has no place for the weight {key}")
    return bert


def load_bert(folder: str) -> Bert:
    """A pretrained BERT of any size."""
    config = parse_config(json.loads(Path(folder, "config.json").read_bytes()), folder)
    return pretrained(Bert(config), read_weights(Path(folder)), folder)
