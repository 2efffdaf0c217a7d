"""Everything around the training loop: its inputs, its folder, signals, saving and resuming."""

import copy
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pghc import Reader
from plumbing import cpu_speed, devices, folders, format_1, models, squad
from plumbing.checkpoints import CHECKPOINT, load_checkpoint, save_checkpoint
from plumbing.names import method_name
from plumbing.questions import read_questions
from plumbing.reading import digest, read_json
from plumbing.tokenizer import longest_input
from plumbing.writing import write_json

# These settings say how a run is carried out, not what it computes. They may change on the way.
FREE = ("out", "device", "micro_batch", "save_every", "fp32")
KL = "kl_after_prior"


def deciding(s: Any) -> dict[str, Any]:
    """The settings that decide a run's result. Runs that agree on these are the same experiment."""
    idle = FREE if s.pg_meets_prior() else (*FREE, KL)
    return {name: value for name, value in asdict(s).items() if name not in idle}


def about(minutes: float) -> str:
    if minutes < 1.5:
        return "about a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 90 else f"about {minutes / 60:.1f} hours"


@contextmanager
def deferred_signals(folder: Path) -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, and exit only once the block has saved its work."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        print(f"stopped, and saved in {folder}: the same command continues", file=sys.stderr)
        raise SystemExit(128 + received[0])


class Run:
    """One run of train.py. Making it only reads; `with run:` takes hold of its folder."""

    def __init__(self, settings: Any):
        s = self.settings = copy.copy(settings)
        self.began = time.monotonic()
        if s.out:
            folders.check_folder(Path(s.out))
        self.device = devices.pick_device(s.device)
        files = {"train": s.train or squad.download("train"), "dev": s.dev or squad.download("dev")}
        self.notes = {}
        self.dev, self.notes["dev"] = read_questions(files["dev"])
        self.questions, self.notes["train"] = read_questions(files["train"])
        self.source = models.Source(s.model)

        # A run is known by its settings and by what is in its files, wherever they are kept.
        files |= {"paraphrases": s.paraphrases} if s.paraphrases else {}
        self.digests = {name: digest(f) for name, f in (files | self.source.files()).items()}
        self.identity = deciding(s) | {name: f"sha256 {d[:16]}" for name, d in self.digests.items()}
        self.folder = self.folder_for(self.identity)
        self.find_earlier_run()
        self.version = folders.format_of(self.folder)
        if self.version == 1:
            texts = {q.context: format_1.Text(q.context) for q in self.questions}
            self.questions = [q._replace(context=texts[q.context]) for q in self.questions]
        self.encoder = self.source.encoder(s.max_length, s.context_first, self.version)
        if s.max_length > (made_for := longest_input(self.source.folder)):
            advice = f"--max-length {made_for} would keep to that"
            print(f"{s.model} has a model_max_length of {made_for}: {advice}", file=sys.stderr)
        self.recent: list[Tensor] = []  # losses that are still on the device

    def folder_for(self, identity: dict[str, Any]) -> Path:
        return Path(self.settings.out or folders.default_folder(identity))

    def find_earlier_run(self) -> None:
        """If a release before 0.4.0 left this run unfinished, go on with it, as it began.

        There the KL came before the prior by default, and an identity named it only if it was
        set to come after, whether that mattered or not.
        """
        s = self.settings
        earlier = {name: value for name, value in self.identity.items() if name != KL}
        if not s.pg_meets_prior():
            earlier[KL] = True
        folder = self.folder_for(earlier)
        begun_today = folders.can_continue(self.folder, self.identity)
        if folders.can_continue(folder, earlier) and not begun_today:
            self.folder, self.identity = folder, earlier
            if s.pg_meets_prior() and s.kl_after_prior:
                s.kl_after_prior = False
                began = f"{folder} goes on with the KL before the prior, as it began"
                print(f"{began}: for today's default, {folders.ELSEWHERE}", file=sys.stderr)

    def __enter__(self) -> "Run":
        self.held = ExitStack()
        claim = folders.claim(self.folder, self.identity, self.device, self.settings.fp32)
        self.precision = self.held.enter_context(claim)
        s = self.settings
        if self.device.type == "cpu":
            cpu_speed.keep_few_kernels(self.precision, s.pass_size())
        what = f"{method_name(s.debias, s.pg, s.hc)} on {s.split}"
        print(f"{self.folder}: {what}, on {self.device} in {self.precision}", file=sys.stderr)
        return self

    def __exit__(self, *_: object) -> None:
        self.held.close()

    def allow_answers_of(self, tokens: int) -> None:
        """The limit is stored with the model. Format 1 knew only the default."""
        if self.version > 1:
            self.encoder.max_answer = tokens

    def is_trained(self) -> bool:
        return (self.folder / models.WEIGHTS).exists()

    def reader(self) -> Reader:
        """The pretrained model; or, if only its scoring is left to do, this run's own."""
        if self.is_trained():
            return models.load_trained(str(self.folder), self.device)[0]
        return models.place(self.source.reader(self.settings.hc), self.device)

    def steps(self, total: int, trainer: Any) -> Iterator[int]:
        """The steps that are left to take. Saves between them, and the model after the last."""
        model, adam, scaler = trainer.model, trainer.adam, trainer.scaler
        losses: list[float] = []  # one for each step done
        began = looked = time.monotonic()
        if (self.folder / CHECKPOINT).exists():
            saved = load_checkpoint(self.folder, model, adam)
            if saved["scale"] != 1:  # steps in another precision had no scale to hand on
                scaler.load_state_dict(scaler.state_dict() | {"scale": saved["scale"]})
            losses, began = saved["losses"], began - saved["seconds"]
            print(f"continuing from step {len(losses)}", file=sys.stderr)
        start = len(losses)
        every = self.settings.save_every
        self.check_disk(model, saves=max(total - 1, start) // every - start // every)
        bar = tqdm(range(start, total), "training", total=total, initial=start, mininterval=1)
        with deferred_signals(self.folder) as signals, bar:
            for step in bar:
                yield step
                now, done, stop = time.monotonic(), step + 1, bool(signals)
                if step == start:
                    warm = now  # the first step is slow: it sets up memory
                if step == start + 4 and self.device.type == "cpu":
                    minutes = (now - warm) / 4 * (total - start) / 60
                    bar.write(f"on this CPU, training will take {about(minutes)}", sys.stderr)
                save = stop or (done % every == 0 and done < total)
                if save or done == total or now > looked + 1:
                    losses += self.read_losses(done, bar)
                    looked = time.monotonic()
                if save:
                    saved = {"losses": losses, "seconds": looked - began}
                    save_checkpoint(self.folder, model, adam, saved | {"scale": scaler.get_scale()})
                if stop:
                    return
            curve = [round(part.mean(), 4) for part in np.array_split(losses, min(total, 10))]
            record = {"steps": total, "train_seconds": round(looked - began, 1), "loss": curve}
            write_json(self.folder / "training.json", record)
            models.save_trained(self.folder, model.reader, self.encoder)

    def check_disk(self, model: torch.nn.Module, saves: int) -> None:
        """Fail now, not hours from now. A checkpoint has the weights and Adam's two averages."""
        weights = sum(p.nbytes for p in model.parameters())
        if (self.folder / CHECKPOINT).exists():  # a new one is written beside it
            needed = 3 * weights if saves else weights
        else:  # the model alone; the model beside a checkpoint; or two checkpoints
            needed = [1, 4, 6][min(saves, 2)] * weights
        if (free := shutil.disk_usage(self.folder).free) < needed:
            sizes = f"{needed / 1e6:,.0f} MB of disk, and {free / 1e6:,.0f} MB are free"
            raise OSError(f"{self.folder} needs {sizes}: make room, or choose another --out")

    def log(self, loss_and_kl: Tensor) -> None:
        self.recent.append(loss_and_kl)

    def read_losses(self, done: int, bar: tqdm) -> list[float]:
        """This waits for a GPU to catch up, so it is done once a second, not once a step."""
        values, self.recent = torch.stack(self.recent).cpu(), []
        if not values.isfinite().all():
            raise ValueError(f"the loss is not finite by step {done}: lower --lr")
        loss, kl = values.mean(dim=0).tolist()
        bar.set_postfix(loss=f"{loss:.3f}", kl=f"{kl:.3f}", refresh=False)
        return values[:, 0].tolist()

    def finish(self, answers: list[str], scores: dict, train_questions: int) -> dict:
        """Store the answers to dev, and the metrics, which mark the run as finished."""
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        ids = [q.id for q in self.dev]
        write_json(self.folder / "predictions.json", dict(zip(ids, answers, strict=True)))
        metrics = scores | {
            "config": asdict(self.settings) | {"out": str(self.folder)},
            "sha256": self.digests,
            "notes": self.notes,
            "train_questions": train_questions,
            **read_json(self.folder / "training.json"),
            "seconds": round(time.monotonic() - self.began, 1),
            **devices.environment(self.device),
            "precision": self.precision,
            "format_version": models.FORMAT_VERSION,
        }
        write_json(self.folder / folders.METRICS, metrics)
        return metrics
