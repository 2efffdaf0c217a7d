"""Whose folder is this? A run gets one of its own, and replaces nobody's files. See docs/runs.md.

A run folder goes through these states:

    run.json  ->  + checkpoint.safetensors  ->  + model.safetensors  ->  + metrics.json
    claimed       training                      trained                  finished
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from plumbing.checkpoints import CHECKPOINT
from plumbing.devices import best_precision
from plumbing.models import FORMAT_VERSION, WEIGHTS, check_version
from plumbing.reading import read_json
from plumbing.tokenizer import TOKENIZER_FILES
from plumbing.writing import clear_scratch, lock, write_json

METRICS = "metrics.json"
TRAINING_KEYS = {"steps", "train_seconds", "loss"}
ELSEWHERE = "choose another --out, or delete the folder"


def default_folder(run: dict[str, Any]) -> Path:
    """The main settings in words, and a hash that tells apart runs that share those."""
    method = run["debias"] + "-pg" * run["pg"] + "-hc" * run["hc"]
    tag = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:6]
    return Path("runs", f"{run['split']}-{method}-seed{run['seed']}-{tag}")


def keys_of(path: Path) -> set[str]:
    try:
        return set(read_json(path))
    except (OSError, ValueError):
        return set()


def check_folder(folder: Path) -> None:
    """Refuse a folder where training would replace anything but an unfinished run's own files.

    A file shows that it is ours by its keys, or by coming after one that does.
    """
    claimed = {"format_version", "identity"} <= keys_of(folder / "run.json")
    configured = claimed and "pghc" in keys_of(folder / "config.json")
    trained = configured and (folder / WEIGHTS).exists()
    ours = {
        "run.json": claimed,
        CHECKPOINT: claimed,
        "training.json": claimed and keys_of(folder / "training.json") == TRAINING_KEYS,
        **dict.fromkeys(["config.json", *TOKENIZER_FILES, WEIGHTS], configured),
        **dict.fromkeys(["predictions.json", METRICS], trained),
        ".lock": claimed
        or not (folder / ".lock").exists()
        or not (folder / ".lock").stat().st_size,
    }
    for name, own in ours.items():
        if not own and os.path.lexists(folder / name):
            raise ValueError(f"{folder} has a {name} of its own: choose another --out")
    if claimed:
        stored = read_json(folder / "run.json")
        check_version(stored, folder)
        if not isinstance(stored["identity"], dict) or "debias" not in stored["identity"]:
            raise ValueError(f"{folder} has a run.json of its own: choose another --out")
    if (folder / METRICS).exists():
        raise ValueError(f"{folder} holds a finished run: {ELSEWHERE}")


def has_begun(folder: Path) -> bool:
    return (folder / CHECKPOINT).exists() or (folder / WEIGHTS).exists()


def can_continue(folder: Path, identity: dict[str, Any]) -> bool:
    """Does the folder hold this very run, begun and not finished?"""
    stopped = has_begun(folder) and not (folder / METRICS).exists()
    return stopped and read_json(folder / "run.json").get("identity") == identity


def format_of(folder: Path) -> int:
    """A run keeps the format that it began in, and with it that format's way of reading text."""
    check_folder(folder)
    return read_json(folder / "run.json")["format_version"] if has_begun(folder) else FORMAT_VERSION


@contextmanager
def claim(
    folder: Path, identity: dict[str, Any], device: torch.device, fp32: bool
) -> Iterator[str]:
    """Hold `folder` for the run that `identity` describes, and give that run's precision."""
    check_folder(folder)  # before the lock, to leave no trace in someone else's folder
    with lock(folder / ".lock", f"another process is training in {folder}"):
        version = format_of(folder)  # and after, in case that other process has just finished
        clear_scratch(folder)
        precision = best = best_precision(device)
        if has_begun(folder):
            stored = read_json(folder / "run.json")
            old = stored["identity"]
            differ = [
                f"{k} was {old.get(k)}, now {identity.get(k)}"
                for k in identity | old
                if old.get(k) != identity.get(k)
            ]
            if differ:
                raise ValueError(f"{folder} holds another run ({'; '.join(differ)}): {ELSEWHERE}")
            # Format 1 names no precision: it was in fp32 on a CPU, and in a GPU's best.
            precision = stored.get("precision", "fp32" if device.type == "cpu" else best)
        if fp32:
            precision = "fp32"
        if precision not in ("fp32", best):
            advice = "if that is slow here, add --fp32"
            print(f"this run goes on in {precision}, as it began: {advice}", file=sys.stderr)
        record = {"format_version": version, "identity": identity, "precision": precision}
        write_json(folder / "run.json", record)
        yield precision
