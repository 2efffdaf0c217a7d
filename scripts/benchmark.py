"""Time training, scoring or asking, ours and Hugging Face's, on the same real questions.

docs/speed.md gives the method. The figures replace this machine's row in docs/speed.json.
"""

import json
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import torch
import torch.nn.functional as F
import transformers

from reproduce import ROOT

# isort: split
import ask
import train
from bert import Layout
from data import Batch, TrainingSet
from plumbing import command, devices, downloads, writing
from plumbing.command import flag
from plumbing.other_models import OtherReader

SIDE = 4096  # of the square matrices that find the matrix rate


@dataclass
class Settings:
    model: str = flag(train.Settings.model, "a hub name or folder; with --ask, a trained reader")
    train: str | None = flag(None, "SQuAD's training file (default: download it)")
    dev: str | None = flag(None, "SQuAD's dev file (default: download it)")
    steps: int | None = flag(None, "timed batches (default: 100 on a GPU, 6 on a CPU)")
    device: str | None = flag(None, command.DEVICE_HELP)
    out: str = flag(str(ROOT / "docs/speed.json"), "the list of machines to update")
    ask: bool = flag(False, "time ask.py against the pipeline; needs transformers 5.2")


def take_turns(steps: list[Callable], batches: list, warm: int) -> list[float]:
    """Each one's mean ms a batch. In turns, so that a machine that drifts slows all alike."""
    size = math.ceil(len(batches[warm:]) / 10)
    turns = [batches[:warm]] + [batches[i : i + size] for i in range(warm, len(batches), size)]
    seconds = torch.zeros(len(turns), len(steps))
    for t, turn in enumerate(turns):
        for i, step in enumerate(steps):
            began = time.perf_counter()
            str([step(batch) for batch in turn][-1])  # to show it, a GPU must catch up
            seconds[t, i] = time.perf_counter() - began
    return (1000 * seconds[1:].sum(dim=0) / len(batches[warm:])).tolist()


def against_matrix(step: Callable, batches: list, warm: int, n: list[int], on: tuple) -> dict:
    """A forward pass needs 2 FLOPs a weight and real token, and attention's. `n` are the rows."""
    source, device, precision = on
    c, D = source.config, source.config.hidden_size
    flops = sum(2 * (4 * D * D + 2 * D * c.intermediate_size) * L + 4 * D * L * L for L in n)
    a = torch.randn(SIDE, SIDE, device=device, dtype=devices.DTYPES[precision])
    matrix_ms, ms = take_turns([lambda _: F.linear(a, a)[0], step], batches, warm)
    rate, reached = 2 * SIDE**3 / matrix_ms, c.num_hidden_layers * flops / len(batches[warm:]) / ms
    return {"Matrix rate, TFLOP/s": rate / 1e9, "Our share of it": reached / rate}


def contestant(on: tuple, job: str, how: str | None = None) -> Callable[[Batch], Any]:
    """Our model, or else transformers', with our step and all our settings."""
    source, device, precision = on
    s = train.Settings(debias="none")
    reader: Any = devices.place(source.reader(s.hc), device)
    trainer = train.Trainer(s, reader, device, precision)
    if how:
        options = {"attn_implementation": "eager" if how == "eager attention" else "sdpa"}
        net = transformers.AutoModelForQuestionAnswering.from_pretrained(source.folder, **options)
        net.base_model.to(devices.DTYPES[precision if job == "Scoring" else "fp32"])  # not the head
        forward: Any = torch.compile(net, dynamic=True) if how == "compiled" else net
        reader = OtherReader(forward, source.config.type_vocab_size > 1).to(device).train()
        trainer.parameters = list(net.parameters())
        trainer.adam = torch.optim.AdamW(trainer.parameters, fused=True)

        def loss(ids: Any, segments: Any, layout: Any, labels: Any, _: Any) -> tuple:
            ce = F.cross_entropy(reader(ids, segments, layout)[0].mT, labels, reduction="none")
            return ce.mean(dim=1), torch.zeros_like(ce[:, 0]), None

        trainer.model = loss  # type: ignore[assignment]

    @torch.no_grad()
    def score(batch: Batch) -> torch.Tensor:
        b = devices.send(batch, device, s.max_length)
        with devices.autocast(device, precision):
            return reader.eval()(b.ids, b.segments, Layout(b.mask, b.slots))[0].cpu()[0, 0, 0]

    return score if job == "Scoring" else lambda batch: trainer.step([batch], s.lr)


def minutes_of(recipes: list[str], inputs: train.Inputs, on: tuple, warm: int, n: int) -> list:
    """Each one's whole training, from n steps that are evenly spaced along it, data and all."""
    source, device, precision = on
    totals: dict[str, int] = {}

    def step(s: train.Settings, trainer: train.Trainer, k1: TrainingSet, share: float) -> Any:
        run = Mock(steps=lambda total: [int(share * totals.setdefault(s.recipe, total))])
        train.fit(s, run, trainer, k1)
        return run.log.call_args

    runs: list[Callable] = []
    for s in [train.Settings(recipe=recipe) for recipe in recipes]:
        trainer = train.Trainer(s, devices.place(source.reader(s.hc), device), device, precision)
        runs.append(partial(step, s, trainer, TrainingSet(inputs.encoder, inputs.examples)))
    times = take_turns(runs, [0.99] * warm + [(i + 0.5) / n for i in range(n)], warm)
    return [ms * total / 60_000 for ms, total in zip(times, totals.values(), strict=True)]


def time_training(inputs: train.Inputs, on: tuple, warm: int, steps: int) -> tuple[dict, dict]:
    """On batches of the default run, and of dev. Both are evenly spaced, by their length."""
    encoder, k1 = inputs.encoder, TrainingSet(inputs.encoder, inputs.examples)
    drawn = [k1.batch(train.draw(train.Settings(), k1, n)) for n in range(21 * steps)]
    drawn.sort(key=lambda batch: -batch.mask.numel())
    run = [drawn[9], drawn[-10]] * (warm // 2) + drawn[10::21]  # or a new size compiles when timed
    rows = sorted(TrainingSet(encoder, encoder.examples(inputs.dev)).windows, key=encoder.length)
    firsts = torch.linspace(0, len(rows), 2 * steps + 1)[1::2].int().tolist()
    dev = [encoder.batch(rows[i : i + 24]) for i in firsts[::-1][:1] * warm + firsts]
    n = [int(row.sum()) for batch in run[warm:] for row in batch.mask]
    facts = against_matrix(contestant(on, "Training"), run, warm, 3 * n, on)  # backward is twice
    facts["Share of padding"] = 1 - sum(n) / sum(batch.mask.numel() for batch in run[warm:])
    lm, fast, best = minutes_of(["paper", "fast", "best"], inputs, on, warm, max(steps, 10))
    facts |= {"Minutes for lm + PGHC": lm, "Fast's share of that": fast / lm, "Best's": best / lm}
    rivals = {}
    for job, batches in ("Training", run), ("Scoring", dev):
        for how in "SDPA", "eager attention", "compiled":
            try:
                both = [contestant(on, job, how), contestant(on, job)]
                rivals[f"{job}, {how}"] = take_turns(both, batches, warm)
            except RuntimeError as error:  # no compiler, or too little memory
                print(f"{job}, {how} is left out: {error}")
    return rivals, facts


def time_asking(inputs: train.Inputs, on: tuple, warm: int, steps: int) -> tuple[dict, dict]:
    """On batches of 32 dev questions, drawn at random."""
    source, device, precision = on
    folder, dtype = str(source.folder), devices.DTYPES[precision]
    ours = ask.load(folder, str(device))
    old = transformers.pipeline("question-answering", folder, device=device, dtype=dtype)
    drawn = random.Random(0).sample(inputs.dev, 32 * (1 + steps))
    files = [drawn[i : i + 32] for i in range(0, len(drawn), 32)]

    def asking(reader: Callable, **options: int) -> Callable:
        return lambda qs: reader(
            question=[q.text for q in qs], context=[q.context for q in qs], **options
        )

    rivals = {
        f"Pipeline, batch_size={n}": take_turns([asking(old, batch_size=n), asking(ours)], files, 1)
        for n in (1, 8)
    }
    singles = [[q] for q in drawn[:64]]
    rivals["Pipeline, a single question"] = take_turns([asking(old), asking(ours)], singles, 2)
    encoder = ours.encoder
    n = [encoder.length(w) for e in encoder.examples(drawn[32:]) for w in encoder.windows(e)]
    pairs = zip(asking(old)(drawn), asking(ours, max_answer_len=15)(drawn), strict=True)
    same = sum(a["answer"] == b["answer"] for a, b in pairs) / len(drawn)
    return rivals, against_matrix(asking(ours), files, 1, n, on) | {"Same answers": same}


def main(s: Settings) -> None:
    writing.check_output(Path(s.out), '"rivals"', "--out")
    device, precision = devices.prepare(s.device, None)
    warm, steps = (20, 100) if device.type == "cuda" else (2, 6)
    dev = s.dev or str(downloads.squad("dev"))
    inputs = train.read_inputs(train.Settings("k1", "lm", model=s.model, train=s.train, dev=dev))
    row: dict = devices.environment(device) | {"model": s.model, "precision": precision}
    row["versions"]["transformers"] = transformers.__version__
    contest, on = time_asking if s.ask else time_training, (inputs.source, device, precision)
    row["rivals"], row["facts"] = contest(inputs, on, warm, s.steps or steps)
    earlier = json.loads(Path(s.out).read_bytes()) if Path(s.out).exists() else []
    others = [r for r in earlier if (r["hardware"], r["model"]) != (row["hardware"], s.model)]
    writing.write_json(Path(s.out), [*others, row])
    print(json.dumps(row, indent=1))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
