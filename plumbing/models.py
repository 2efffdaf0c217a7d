"""Readers, from and to folders in Hugging Face's layout."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import bert
from data import Encoder
from pghc import Reader
from plumbing import cpu_speed
from plumbing.downloads import locate
from plumbing.notes import say
from plumbing.other_models import load_other
from plumbing.reading import read_json
from plumbing.tokenizer import TOKENIZER_FILES, load_tokenizer, longest_input, ready, save_tokenizer
from plumbing.writing import write_json, write_tensors

FORMAT_VERSION = 3
WEIGHTS = "model.safetensors"


def check_version(stored: dict, source: str | Path) -> None:
    if (found := stored.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        known = f"this pghc reads 1 to {FORMAT_VERSION}"
        raise ValueError(f"{source} has format version {found}; {known}")


def head_tensors(reader: Reader) -> dict[str, Tensor]:
    """What a Reader adds to BERT, as views in the shapes that are stored.

    transformers knows nothing of HC, and would put our span head on the last layer alone with
    just a warning. So with HC the head is stored as (1, 2, D), a shape that it refuses.
    """
    head = {k: tensor for k, tensor in reader.state_dict().items() if not k.startswith("bert.")}
    if reader.hc:
        head["qa_outputs.weight"] = head["qa_outputs.weight"][None]
    return head


def place(reader: Reader, device: torch.device) -> Reader:
    """Move a reader to the device, in the form that is faster there."""
    if device.type == "cpu":
        cpu_speed.speed_up(reader)
    return reader.to(device)


def read_config(name: str) -> dict:
    if Path(name, "run.json").exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name} is not trained yet: repeat its training command to continue")
    return read_json(locate(name, weights=False) / "config.json")


class Source:
    """A model's folder or hub name. Its weights are read only when a reader is asked for."""

    def __init__(self, name: str):
        self.name = name
        # The config comes first, so that the wrong kind of model is refused before its download.
        self.stored = read_config(name)
        self.config = bert.parse_config(self.stored, name)
        self.folder = locate(name)

    def files(self) -> dict[str, Path]:
        """Every file that training reads."""
        small = [self.folder / name for name in ("config.json", *TOKENIZER_FILES)]
        first, *shards = bert.weight_files(self.folder)
        return {"model": first} | {path.name: path for path in shards + small if path.exists()}

    def encoder(self, max_length: int, context_first: bool) -> Encoder:
        limit = self.config.max_position_embeddings
        if max_length > limit:
            raise ValueError(
                f"--max-length {max_length} is above the {limit} positions of {self.name}"
            )
        if max_length > (made_for := longest_input(self.folder)):
            say(f"{self.name} was made for --max-length {made_for}, says its model_max_length")
        tokenizer = ready(load_tokenizer(self.folder), self.config.vocab_size, self.name)
        return Encoder(tokenizer, max_length, context_first)

    def reader(self, hc: bool, trained: bool = False) -> Reader:
        """A span head in the file is kept if it was trained on the same kind of input."""
        weights = bert.read_weights(self.folder)
        has_head = "qa_outputs.weight" in weights
        if trained and not has_head:
            raise ValueError(f"{self.name} has no trained span head (qa_outputs): train it first")
        reader = Reader(bert.pretrained(self.config, weights, self.name), hc)
        if trained or (has_head and ("hc.gate.weight" in weights) == hc):
            bert.fill(head_tensors(reader), weights, self.name)
        elif has_head:
            advice = f"{'--no-hc' if hc else '--hc'} would keep its own"
            say(f"{self.name}: starting a new span head; {advice}")
        return reader


def load_trained(name: str, device: torch.device) -> tuple[Any, Encoder]:
    """A run, or anyone's extractive reader, ready to answer. A BERT goes through bert.py."""
    if read_config(name).get("model_type", "bert") not in ("bert", "bert-hc"):
        other, encoder = load_other(name)
        return other.to(device), encoder
    source = Source(name)
    length = min(source.config.max_position_embeddings, longest_input(source.folder), 512)
    theirs = {"format_version": FORMAT_VERSION, "max_length": length, "context_first": False}
    ours = theirs | source.stored.get("pghc", {})
    check_version(ours, name)
    reader = source.reader(hc=source.stored.get("model_type") == "bert-hc", trained=True)
    encoder = source.encoder(ours["max_length"], ours["context_first"])
    encoder.max_answer = ours.get("max_answer", encoder.max_answer)
    return place(reader.eval(), device), encoder


def save_trained(folder: Path, reader: Reader, encoder: Encoder) -> None:
    ours = {key: getattr(encoder, key) for key in ("max_length", "context_first", "max_answer")}
    config = asdict(reader.bert.config) | {"pghc": {"format_version": FORMAT_VERSION, **ours}}
    kind = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
    write_json(folder / "config.json", ({"model_type": "bert-hc"} if reader.hc else kind) | config)
    save_tokenizer(folder, encoder.tokenizer, encoder.max_length)
    body = {f"bert.{k}": t for k, t in bert.to_hugging_face(reader.bert.state_dict()).items()}
    write_tensors(folder / WEIGHTS, body | head_tensors(reader))  # last: it marks the run trained
