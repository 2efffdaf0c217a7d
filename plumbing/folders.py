"""Run folders: whose they are, and which experiment each holds. docs/runs.md has the format.

run.json  ->  + checkpoint.safetensors  ->  + model.safetensors  ->  + metrics.json
claimed       training                      trained                  finished
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from plumbing.devices import environment
from plumbing.models import FORMAT_VERSION, WEIGHTS, check_version
from plumbing.notes import say
from plumbing.reading import digest, field, read_json
from plumbing.run import CHECKPOINT, TRAINING
from plumbing.writing import SCRATCH, check_output, lock, write_json

METRICS = "metrics.json"
HELD_OUT = "held-out.json"
ELSEWHERE = "choose another --out, or delete the folder"
# Each file that a run writes -> one that it always writes earlier, and its own mark, if any.
FILES = {
    "run.json": ("run.json", r'\A\{\s*"format_version": \d+,\s*"identity": \{[^}]*"debias"'),
    ".lock": ("run.json", ""),
    CHECKPOINT: ("run.json", ""),
    TRAINING: ("run.json", r'\A\{\s*"steps": \d+,\s*"train_seconds"'),
    "config.json": ("run.json", r'"pghc": \{'),
    "tokenizer.json": ("config.json", ""),
    "tokenizer_config.json": ("config.json", ""),
    "vocab.txt": ("config.json", None),  # never written, but it would be taken for the run's
    HELD_OUT: ("run.json", r'\A\{\s*"held_out_by": "pghc"'),
    WEIGHTS: ("config.json", ""),
    "predictions.json": (WEIGHTS, ""),
    METRICS: (WEIGHTS, ""),
}


def check_folder(folder: Path) -> None:
    """Refuse a folder where training would replace anything but an unfinished run's own files."""
    for name, (earlier, mark) in FILES.items():
        follows = (folder / earlier).exists() and (folder / earlier).stat().st_size
        check_output(folder / name, mark if follows else None, "--out")
    if (folder / METRICS).exists():
        raise ValueError(f"{folder} holds a finished run: {ELSEWHERE}")


def read_run(folder: Path) -> dict[str, Any]:
    """run.json, in today's format."""
    stored = read_json(folder / "run.json")
    check_version(stored, folder)
    identity = field(stored, "identity", str(folder / "run.json"), dict)
    if stored["format_version"] < 3:
        # The KL once came before the prior unless it was named, whether that mattered or not.
        if identity.get("pg") and identity.get("debias") in ("bp", "lm", "poe"):
            identity.setdefault("kl_after_prior", False)
        elif not identity.get("pg") or identity.get("debias") in ("none", "rp", "move", "lineup"):
            identity.pop("kl_after_prior", None)
        # Format 1 names no precision: it was a GPU's best, or else fp32.
        stored.setdefault("precision", None if torch.cuda.is_available() else "fp32")
    return stored


def stopped_run(folder: Path) -> dict[str, Any]:
    """The run.json of a run that has begun and not finished; otherwise nothing."""
    has = {name for name in FILES if (folder / name).is_file()}
    begun = "run.json" in has and has & {CHECKPOINT, WEIGHTS}
    return read_run(folder) if begun and METRICS not in has else {}


def as_it_began(out: str | None, name: str, default: Any) -> Any:
    """A setting that was not given: that of the stopped run in `out`, or else the default."""
    value = stopped_run(Path(out)).get("identity", {}).get(name, default) if out else default
    if value != default:
        say(f"{out} goes on with {name}={value}, as it began")
    return value


def method_of(settings: dict[str, Any]) -> str:
    """Such as "none", "lm+hc" or "lm+pg+hc"."""
    return settings["debias"] + "+pg" * settings["pg"] + "+hc" * settings["hc"]


def method_name(method: str) -> str:
    """The same as the paper writes it: "none", "lm + HC" or "lm + PGHC"."""
    debias, *parts = method.split("+")
    return f"{debias} + {''.join(parts).upper()}" if parts else debias


class Folder:
    """One run's folder. A run is known by its settings and by its files' contents."""

    def __init__(self, out: str | None, settings: dict[str, Any], files: dict[str, str | Path]):
        self.began = time.monotonic()
        self.digests = {name: digest(file) for name, file in files.items()}
        self.identity = settings | {name: f"sha256 {d[:16]}" for name, d in self.digests.items()}
        self.method = method_of(settings)
        tag = hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:6]
        name = f"{settings['split']}-{self.method.replace('+', '-')}-seed{settings['seed']}-{tag}"
        self.path = Path(out or Path("runs", name))
        check_folder(self.path)  # before the lock, to leave no trace in someone else's folder
        self.precision = stopped_run(self.path).get("precision")

    @contextmanager
    def claim(self, device: torch.device, precision: str) -> Iterator[None]:
        """Keep other processes out, and refuse to go on with any run but this one."""
        with lock(self.path / ".lock", f"another process is training in {self.path}"):
            check_folder(self.path)  # again, in case that other process has just finished
            for scratch in self.path.glob(f"{SCRATCH}*"):  # what killed writes left behind
                shutil.rmtree(scratch, ignore_errors=True)
            old, new = stopped_run(self.path).get("identity", self.identity), self.identity
            if differ := [key for key in new | old if old.get(key) != new.get(key)]:
                changes = "; ".join(f"{k} was {old.get(k)}, now {new.get(k)}" for k in differ)
                raise ValueError(f"{self.path} holds another run ({changes}): {ELSEWHERE}")
            record = {"format_version": FORMAT_VERSION, "identity": new, "precision": precision}
            write_json(self.path / "run.json", record)
            what = f"{method_name(self.method)} on {new['split']}"
            say(f"{self.path}: {what}, on {device} in {precision}")
            if new["hc"]:
                say("with HC, the model will load only here; with --no-hc, in transformers too")
            self.where = environment(device) | {"precision": precision}
            yield

    def is_trained(self) -> bool:
        return (self.path / WEIGHTS).exists()

    def finish(self, predictions: dict[str, str], scores: dict, settings: dict) -> dict:
        """Store the answers to dev, and the metrics, which mark the run as finished."""
        (self.path / CHECKPOINT).unlink(missing_ok=True)
        write_json(self.path / "predictions.json", predictions)
        metrics = scores | {
            "config": settings | {"out": str(self.path)},
            "sha256": self.digests,
            **read_json(self.path / TRAINING),
            "seconds": round(time.monotonic() - self.began, 1),
            **self.where,
            "format_version": FORMAT_VERSION,
        }
        write_json(self.path / METRICS, metrics)
        return metrics


def group_by_setting(runs: list[str]) -> dict[str, list[str]]:
    """A name for each setting -> its seeds. Any other model stands alone, under its own name."""
    distinct = {os.path.realpath(run): run for run in runs}.values()
    ours = [run for run in distinct if all(Path(run, f).is_file() for f in ("run.json", TRAINING))]
    known = {run: read_run(Path(run))["identity"] for run in ours}
    groups: dict[str, list[str]] = {}
    for run in distinct:
        name = run
        if mine := known.get(run):
            title = method_of(mine), mine["split"]
            alike = [o for o in known.values() if (method_of(o), o["split"]) == title]
            keys = dict.fromkeys(key for other in alike for key in other if key != "seed")
            differ = [key for key in keys if any(o.get(key) != mine.get(key) for o in alike)]
            seeds = [o["seed"] for o in alike if all(o.get(key) == mine.get(key) for key in differ)]
            # Two runs with one seed are a copy, or were made by different code. Neither is luck.
            if len(set(seeds)) == len(seeds):
                words = [f"{key}={mine.get(key)}" for key in differ]
                name = ", ".join([f"{method_name(title[0])} on {title[1]}", *words])
        groups.setdefault(name, []).append(run)
    return groups
