"""What is needed to choose between methods without looking at dev. reproduce.py uses it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import pghc
from plumbing.questions import EXPECTED
from plumbing.reading import digest, field, read_values
from plumbing.writing import write_json


def hold_out(path: str | Path, every: int = 1) -> dict[str, str]:
    """Split the training file by article, a tenth to score on, as --train and --dev.

    With `every` at 4, one in four of that tenth's paragraphs is kept, so scoring is quicker.
    """
    document = read_values(path, EXPECTED)[0]
    articles = field(document, "data", str(path), list)
    random.Random(0).shuffle(articles)
    cut = max(len(articles) // 10, 1)
    scored = [a | {"paragraphs": a["paragraphs"][::every]} for a in articles[:cut]]
    stem = f"runs/holdout-{digest(path)[:8]}"
    files = {"train": f"{stem}-train.json", "dev": f"{stem}-every-{every}.json"}
    Path("runs").mkdir(exist_ok=True)
    for name, part in ("train", articles[cut:]), ("dev", scored):
        if not Path(files[name]).exists():
            write_json(Path(files[name]), {"data": part})
    return files


@contextmanager
def watch_mixin(steps: int = 20) -> Iterator[dict[str, float]]:
    """Look inside the learned mixin while a run trains. Afterwards the dict holds two means
    over its last steps, or nothing if no mixin was trained:

    gate        g, the strength that the model gives the prior
    own_mass    the model's own probability on the sentence that the prior favours
    """
    outputs: list[Tensor] = []
    seen: list[tuple[float, float]] = []

    def after_forward(module: nn.Module, inputs: tuple, output: Any) -> None:
        if isinstance(module, nn.Linear) and module.out_features == 1:  # Objective.trust
            outputs.append(output.detach()[:, 0])
        if isinstance(module, pghc.Objective) and outputs:
            _, _, layout, _, prior = inputs
            log_p = output[2].detach()  # (V, B, 2, L)
            layout = layout.repeat(len(log_p))
            trust = layout.pad(outputs.pop()).masked_fill(~layout.mask, pghc.NEVER)
            gate = F.softplus(trust.amax(dim=-1))
            own_mass = (log_p.exp() * (prior > 0.5)).sum(dim=-1)
            seen.append((gate.mean().item(), own_mass.mean().item()))

    means: dict[str, float] = {}
    with nn.modules.module.register_module_forward_hook(after_forward):
        yield means
    if seen:
        means["gate"], means["own_mass"] = np.mean(seen[-steps:], axis=0).round(4).tolist()
