"""Readers, from and to folders in Hugging Face's layout.

RoBERTa, XLM-R and DistilBERT are BERT under other names, so bert.py runs them too. RoBERTa never
uses its first two positions and has one segment. DistilBERT has none.
"""

import re
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bert
from data import Encoder
from pghc import Reader
from plumbing import tokenizer
from plumbing.devices import DTYPES, place
from plumbing.downloads import locate
from plumbing.notes import say
from plumbing.other_models import load_other
from plumbing.reading import read_json
from plumbing.writing import write_json, write_tensors

FORMAT_VERSION = 3
WEIGHTS = "model.safetensors"
# A model_type -> its classes' first name in transformers.
KINDS = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "distilbert": "DistilBert",
}
# BERT's names -> DistilBERT's, in config.json and in the weights. The first that fits is taken.
DISTILLED = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "hidden_act": "activation",
    "encoder.layer": "transformer.layer",
    "self.query": "q_lin",
    "self.key": "k_lin",
    "self.value": "v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
}
POSITIONS = "embeddings.position_embeddings.weight"
STORED = "max_length", "context_first", "max_answer", "abstains"  # of an Encoder


def renamed(values: dict, names: dict[str, str]) -> dict:
    pattern = rf"\b({'|'.join(names)})\b" if names else "$^"
    return {re.sub(pattern, lambda found: names[found[0]], k): v for k, v in values.items()}


def check_version(stored: dict, source: str | Path) -> None:
    if (found := stored.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{source} has format version {found}; we read 1 to {FORMAT_VERSION}")


def head_tensors(reader: Reader) -> dict[str, Tensor]:
    """What a Reader adds to BERT, as views in the shapes that are stored.

    transformers knows nothing of HC, and would put our span head on the last layer alone with
    just a warning. So with HC the head is stored as (1, 2, D), a shape that it refuses.
    """
    head = {k: tensor for k, tensor in reader.state_dict().items() if not k.startswith("bert.")}
    if reader.hc:
        head["qa_outputs.weight"] = head["qa_outputs.weight"][None]
    return head


def kind_of(name: str) -> str:
    if Path(name, "run.json").exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is not trained yet: repeat its training command to continue")
    config = read_json(locate(name, weights=False) / "config.json")
    return str(config.get("model_type", "bert")).removesuffix("-hc")


class Source:
    """A model's folder or hub name. Its weights are read only when a reader is asked for."""

    def __init__(self, name: str):
        self.name, self.kind = name, kind_of(name)
        if self.kind not in KINDS:  # before its weights are downloaded
            advice = 'mend the data for its own trainer ("Mend the data" in docs/recipes.md)'
            raise ValueError(f"{name} is a {self.kind}, not one of {', '.join(KINDS)}: {advice}")
        self.folder = locate(name)
        self.stored = read_json(self.folder / "config.json")
        self.names = DISTILLED if self.kind == "distilbert" else {}
        self.our_names = {theirs: ours for ours, theirs in self.names.items()}
        raw = renamed(self.stored, self.our_names)
        config = bert.parse_config(raw | {"model_type": "bert", "type_vocab_size": 2}, name)
        self.pad = self.stored.get("pad_token_id", 1) if "roberta" in self.kind else 0
        self.unused = self.pad + 1 if "roberta" in self.kind else 0  # positions, at the start
        positions = config.max_position_embeddings - self.unused
        segments = 0 if self.kind == "distilbert" else raw.get("type_vocab_size", 2)
        self.config = replace(config, max_position_embeddings=positions, type_vocab_size=segments)
        self.prefix = self.kind.removeprefix("xlm-") + "."  # of its weights' names
        self.has_hc = str(self.stored.get("model_type")).endswith("-hc")
        # How it is to be asked: as a run of ours was trained, or else by the defaults.
        length = tokenizer.longest_input(self.folder, min(positions, 512))
        self.own = {"format_version": 1, "max_length": length} | self.stored.get("pghc", {})
        check_version(self.own, name)

    def files(self) -> dict[str, Path]:
        """The files that tell this model from any other."""
        small = [self.folder / name for name in ("config.json", *tokenizer.TOKENIZER_FILES)]
        first, *shards = bert.weight_files(self.folder)
        return {"model": first} | {path.name: path for path in shards + small if path.exists()}

    def encoder(self, max_length: int, context_first: bool) -> Encoder:
        if max_length > (limit := self.config.max_position_embeddings):
            raise ValueError(f"--max-length {max_length} is above the {limit} of {self.name}")
        if max_length > (made_for := tokenizer.longest_input(self.folder, limit)):
            say(f"{self.name} was made for --max-length {made_for}, says its model_max_length")
        loaded = tokenizer.load_tokenizer(self.folder, self.stored)
        encoder = tokenizer.make_encoder(loaded, vars(self.config), max_length, self.name)
        return replace(encoder, context_first=context_first)

    def reader(self, hc: bool, trained: bool = False) -> Reader:
        """A span head in the file is kept if it was trained on the same kind of input."""
        weights = {
            k.removeprefix(self.prefix): t for k, t in bert.read_weights(self.folder).items()
        }
        weights = renamed(weights, self.our_names)
        if self.unused and POSITIONS in weights:
            weights[POSITIONS] = weights[POSITIONS][self.unused :]
        has_head = "qa_outputs.weight" in weights
        if trained and not has_head:
            raise ValueError(f"{self.name} has no trained span head (qa_outputs): train it first")
        body = bert.Bert(self.config)
        body.embeddings.token.padding_idx = self.pad  # RoBERTa's token 0 is its [CLS]
        if not self.config.type_vocab_size:
            body.embeddings.add_module("segment", nn.Unflatten(0, (-1, 1)))  # adds the ids: zeros
        reader = Reader(bert.pretrained(body, weights, self.name), hc)
        if trained or (has_head and ("hc.gate.weight" in weights) == hc):
            bert.fill(head_tensors(reader), weights, self.name)
        elif has_head:
            say(f"{self.name}: starting a new span head; --{'no-' * hc}hc would keep its own")
        return reader

    def save(self, folder: Path, reader: Reader, encoder: Encoder) -> None:
        """A reader that was trained from this model, under this model's own names."""
        config = renamed(asdict(self.config), self.names)
        config["max_position_embeddings"] += self.unused
        config |= {key: id for key, id in self.stored.items() if key.endswith("_token_id")}
        config["model_type"] = self.kind + "-hc" * bool(reader.hc)
        config["architectures"] = None if reader.hc else [f"{KINDS[self.kind]}ForQuestionAnswering"]
        config["pghc"] = {"format_version": FORMAT_VERSION} | {k: vars(encoder)[k] for k in STORED}
        write_json(folder / "config.json", config)
        tokenizer.copy_tokenizer(self.folder, self.stored, folder, encoder.max_length)
        body = bert.to_hugging_face(reader.bert.state_dict())
        body[POSITIONS] = F.pad(body[POSITIONS], (0, 0, self.unused, 0))
        body = {self.prefix + key: tensor for key, tensor in renamed(body, self.names).items()}
        write_tensors(folder / WEIGHTS, body | head_tensors(reader))  # last: now it is trained


def load_trained(
    name: str, device: torch.device, precision: str = "fp32"
) -> tuple[nn.Module, Encoder]:
    """A run, or anyone's reader, ready to answer. What bert.py cannot run goes to transformers."""
    try:
        source = Source(name)
        encoder = source.encoder(source.own["max_length"], context_first=False)
    except ValueError:
        if kind_of(name) == "bert":
            raise
        other, encoder = load_other(name)
        return other.to(device), encoder
    encoder = replace(encoder, **{key: source.own[key] for key in STORED if key in source.own})
    reader = source.reader(source.has_hc, trained=True).eval()
    for module in reader.bert.modules():  # cast once, where autocast would in every pass
        if isinstance(module, nn.Linear):
            module.to(DTYPES[precision])
    return place(reader, device), encoder
