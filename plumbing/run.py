"""The steps of a run that can stop anywhere: checkpoints, signals, and a bar of its progress."""

import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from tqdm import tqdm

from plumbing.notes import say
from plumbing.writing import write_json, write_tensors

CHECKPOINT = "checkpoint.safetensors"
TRAINING = "training.json"


class Run:
    """Inside `with`, Ctrl-C and SIGTERM are only noted, and obeyed once the work is saved."""

    def __init__(
        self,
        folder: Path,
        model: nn.Module,
        adam: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
        save_every: int,
    ):
        self.folder, self.save_every = folder, save_every
        self.model, self.adam, self.scaler = model, adam, scaler
        self.losses: list[float] = []  # one for each step done
        self.recent: list[Tensor] = []  # losses that are still on the device
        self.unchanged: dict[str, list[int]] = {}  # a remedy -> windows left as they were, of all
        self.began = time.monotonic()
        self.signals: list[int] = []

    def __enter__(self) -> Self:
        self.handlers = {
            number: signal.signal(number, lambda number, _: self.signals.append(number))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, error: object, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        if self.signals and error in (None, SystemExit):
            say(f"stopped, and saved in {self.folder}: the same command continues")
            sys.exit(128 + self.signals[0])

    def save(self) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, w in self.model.named_parameters():
            tensors |= {f"{kind}/{name}": t for kind, t in self.adam.state.get(w, {}).items()}
        seconds, scale = time.monotonic() - self.began, self.scaler.get_scale()
        for name, value in {"losses": self.losses, "seconds": seconds, "scale": scale}.items():
            tensors[f"progress/{name}"] = torch.tensor(value, dtype=torch.float64)
        tensors |= {f"unchanged/{name}": torch.tensor(n) for name, n in self.unchanged.items()}
        write_tensors(self.folder / CHECKPOINT, tensors)

    def load(self) -> None:
        try:
            stored = load_file(self.folder / CHECKPOINT)
            # Before format 3, the mixin's gate lay outside the mixin.
            saved = {key.replace("/trust.", "/mix.trust."): t for key, t in stored.items()}
            self.model.load_state_dict({k: saved[f"model/{k}"] for k in self.model.state_dict()})
            names = [name for name, w in self.model.named_parameters() if w.requires_grad]
            state = {
                i: {k: saved[f"{k}/{name}"].clone() for k in ("step", "exp_avg", "exp_avg_sq")}
                for i, name in enumerate(names)
            }
        except (SafetensorError, KeyError) as error:
            raise ValueError(
                f"{self.folder / CHECKPOINT} is damaged ({error}): delete it"
            ) from None
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
        if (scale := saved["progress/scale"].item()) != 1:  # only fp16 has a scale to hand on
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": scale})
        self.losses = saved["progress/losses"].tolist()
        self.began -= saved["progress/seconds"].item()
        counts = [key for key in saved if key.startswith("unchanged/")]
        self.unchanged = {key.partition("/")[2]: saved[key].tolist() for key in counts}
        say(f"continuing from step {len(self.losses)}")

    def steps(self, total: int) -> Iterator[int]:
        """The steps that are left to take. It saves between them, and sums up after the last."""
        if (self.folder / CHECKPOINT).exists():
            self.load()
        needed = 3 * sum(p.nbytes for p in self.model.parameters())  # with Adam's two averages
        if shutil.disk_usage(self.folder).free < needed:
            raise OSError(f"{self.folder} needs {needed / 1e6:,.0f} MB of disk: make room")
        start, looked = len(self.losses), time.monotonic()
        with tqdm(range(start, total), "training", total, initial=start, mininterval=1) as bar:
            for step in bar:
                yield step
                now, done, stop = time.monotonic(), step + 1, bool(self.signals)
                save = stop or (done % self.save_every == 0 and done < total)
                if save or done == total or now > looked + 1:
                    bar.set_postfix(self.read_losses(), refresh=False)
                    looked = time.monotonic()
                if save:
                    self.save()
                if stop:
                    raise SystemExit
        for name, (same, drawn) in self.unchanged.items():
            say(f"{name} left {same:,} of the {drawn:,} windows drawn as they were")
        parts = np.array_split(self.losses, min(total, 10))
        spent = {"steps": len(self.losses), "train_seconds": round(looked - self.began, 1)}
        course = {"loss": [round(part.mean(), 4) for part in parts], "unchanged": self.unchanged}
        write_json(self.folder / TRAINING, spent | course)

    def log(self, loss_and_kl: Tensor) -> None:
        self.recent.append(loss_and_kl)

    def count_unchanged(self, remedy: Callable, before: list, after: list) -> None:
        """A remedy must not do nothing in silence."""
        counts = self.unchanged.setdefault(getattr(remedy, "__name__", "the remedy"), [0, 0])
        counts[0] += sum(old is new for old, new in zip(before, after, strict=True))
        counts[1] += len(before)

    def read_losses(self) -> dict[str, str]:
        """What the bar shows. This waits for a GPU to catch up, so it is not done every step."""
        values, self.recent = torch.stack(self.recent).cpu(), []
        self.losses += values[:, 0].tolist()
        if not values.isfinite().all():
            raise ValueError(f"the loss is not finite by step {len(self.losses)}: lower --lr")
        loss, kl = values.mean(dim=0).tolist()
        idle = {f"no {name}": f"{same / n:.0%}" for name, (same, n) in self.unchanged.items()}
        return {"loss": f"{loss:.3f}", "kl": f"{kl:.3f}", **idle}
