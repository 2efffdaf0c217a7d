"""Time training and scoring, ours and Hugging Face's, on the same real batches.

docs/speed.md gives the method. The figures replace this machine's row in docs/speed.json, and
scripts/report.py draws the page from that.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import train
from bert import Layout
from data import Batch, TrainingSet
from plumbing import command, devices, downloads, models, writing
from plumbing.command import flag

SIDE = 4096  # of the square matrices that find the matrix rate
Step = Callable[[Batch], Any]


@dataclass
class Settings:
    model: str = flag(train.Settings.model, "a BERT's hub name or folder")
    train: str | None = flag(None, "SQuAD's training file (default: download it)")
    dev: str | None = flag(None, "SQuAD's dev file (default: download it)")
    steps: int | None = flag(None, "timed steps (default: 200 on a GPU, 6 on a CPU)")
    device: str | None = flag(None, command.DEVICE_HELP)
    out: str = flag(str(ROOT / "docs/speed.json"), "the list of machines to update")


def take_turns(steps: list[Step], batches: list[Batch], warm: int) -> list[float]:
    """Each one's mean ms a batch. In turns, so that a machine that drifts slows all alike."""
    timed = batches[warm:]
    # A compiled rival may compile anew for a new range of sizes, so it meets both ends untimed.
    ends = [pick(timed, key=lambda batch: batch.mask.numel()) for pick in (min, max)]
    size = math.ceil(len(timed) / 10)
    turns = [batches[:warm] + ends] + [timed[i : i + size] for i in range(0, len(timed), size)]
    seconds = torch.zeros(len(turns), len(steps))
    for t, turn in enumerate(turns):
        for i, step in enumerate(steps):
            began = time.perf_counter()
            [step(batch) for batch in turn][-1].cpu()  # the copy waits for a GPU to catch up
            seconds[t, i] = time.perf_counter() - began
    return (1000 * seconds[1:].sum(dim=0) / len(timed)).tolist()


def ours(source: models.Source, device: torch.device, precision: str, job: str) -> Step:
    s = train.Settings(debias="lm" if job == "pghc" else "none")
    reader = models.place(source.reader(s.hc), device)
    trainer = train.Trainer(s, reader, device, precision)

    @torch.no_grad()
    def score(batch: Batch) -> torch.Tensor:
        b = devices.send(batch, device, s.max_length)
        with devices.autocast(device, precision):
            return reader.eval()(b.ids, b.segments, Layout(b.mask, b.slots))[0].cpu()

    return score if job == "Scoring" else lambda batch: trainer.step([batch], s.lr)


def peer(source: models.Source, device: torch.device, precision: str, job: str, how: str) -> Step:
    """It gets all of our settings that help."""
    options = {"attn_implementation": "eager" if how == "eager attention" else "sdpa"}
    net = transformers.AutoModelForQuestionAnswering.from_pretrained(source.folder, **options).to(
        device
    )
    mode = {"compiled": "default", "CUDA graphs": "reduce-overhead"}.get(how)
    forward = torch.compile(net, dynamic=True, mode=mode) if mode else net
    if job == "Scoring":
        net.to(devices.DTYPES[precision]).requires_grad_(False)  # no casts: faster than autocast
    adam = torch.optim.AdamW(net.train(job == "Training").parameters(), 3e-5, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step(batch: Batch) -> torch.Tensor:
        b = batch.to(device)
        extra = -b.mask.shape[1] % 64 if how == "CUDA graphs" else 0  # they need few shapes
        inputs = [F.pad(grid, (0, extra)) for grid in (b.ids, b.mask.long(), b.segments)]
        if job == "Scoring":
            return torch.stack(forward(*inputs)[:2]).cpu()
        start, end = b.labels.T.contiguous()
        with devices.autocast(device, precision):
            loss = forward(*inputs, start_positions=start, end_positions=end).loss
        scaler.scale(loss).backward()
        scaler.unscale_(adam)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(adam)
        scaler.update()
        adam.zero_grad()
        return loss.detach()

    return step


def peak_gb(device: torch.device) -> float:
    """What the GPU's allocator held, or this process's resident memory where Linux tells it."""
    if device.type == "cuda" or sys.platform != "linux":
        return torch.cuda.max_memory_reserved() / 1e9 or math.nan
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def main(s: Settings) -> None:
    writing.check_output(Path(s.out), '"matrix_share"', "--out")
    device, precision = devices.prepare(s.device, None)
    gpu = device.type == "cuda"
    warm, steps = 100 if gpu else 2, s.steps or (200 if gpu else 6)
    default = train.Settings(
        "k1", "lm", model=s.model, train=s.train, dev=s.dev or str(downloads.squad("dev"))
    )
    _, examples, dev, source, encoder, *_ = train.read_inputs(default)
    k1, on = TrainingSet(encoder, examples), (source, device, precision)

    # The default run's own batches, in its order; and evenly spaced ones of dev, sorted by length.
    run = [train.draw(default, k1, n) for n in range(len(k1.windows) // 6 + warm + steps)]
    rows = sorted(TrainingSet(encoder, encoder.examples(dev)).windows, key=encoder.length)
    firsts = torch.linspace(0, len(rows), 2 * steps + 1)[1::2].int().tolist()
    batches = {"Training": [k1.batch(windows) for windows in run[: warm + steps]]}
    batches["Scoring"] = [encoder.batch(rows[i : i + 24]) for i in firsts[:1] * warm + firsts]
    n = torch.cat([batch.mask.sum(dim=1) for batch in batches["Training"][warm:]]).double()
    padding = 1 - float(n.sum()) / sum(batch.mask.numel() for batch in batches["Training"][warm:])
    row = devices.environment(device)
    row |= {"model": s.model, "precision": precision, "steps": steps}
    row["versions"]["transformers"] = transformers.__version__

    # PGHC comes first, so that the peak of memory is its own. It meets the run's largest batch.
    step = ours(*on, "pghc")
    row["pghc_ms"] = take_turns([step], batches["Training"], warm)[0]
    step(k1.batch(max(run, key=lambda windows: sum(map(encoder.length, windows)))))
    row |= {"pghc_gb": peak_gb(device), "padding": padding, "rivals": {}}

    # The arithmetic that a plain step needs: 6 FLOPs a weight and real token, and attention.
    c, D = source.config, source.config.hidden_size
    flops = 6 * (4 * D * D + 2 * D * c.intermediate_size) * n + 12 * D * n**2
    row["plain_tflop"] = c.num_hidden_layers * float(flops.sum()) / steps / 1e12
    a = torch.randn(SIDE, SIDE, device=device, dtype=devices.DTYPES[precision])
    both = [lambda _: [F.linear(a, a)[0] for _ in range(10)][-1], ours(*on, "Training")]
    matrix_ms, plain_ms = take_turns(both, batches["Training"], warm)
    row["matrix_tflops"] = 10 * 2 * SIDE**3 / matrix_ms / 1e9
    row["matrix_share"] = 1000 * row["plain_tflop"] / plain_ms / row["matrix_tflops"]

    for job, more in ("Training", ["CUDA graphs" if gpu else "eager attention"]), ("Scoring", []):
        for how in "SDPA", "compiled", *more:
            try:
                both = [peer(*on, job, how), ours(*on, job)]
                row["rivals"][f"{job}, {how}"] = take_turns(both, batches[job], warm)
            except RuntimeError as error:  # no compiler, or too little memory
                print(f"{job}, {how} is left out: {error}", file=sys.stderr)
    earlier = json.loads(Path(s.out).read_bytes()) if Path(s.out).exists() else []
    others = [r for r in earlier if (r["hardware"], r["model"]) != (row["hardware"], s.model)]
    writing.write_json(Path(s.out), [*others, row])
    print(json.dumps(row, indent=1))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
