"""Fine-tune BERT on a biased slice of SQuAD, then see whether it learned to read.

    text -> tokens -> encoder -> span scores -> loss -> answer: this file runs it all

    python train.py --split k1 --debias none --no-pg --no-hc    the disease
    python train.py --split k1 --debias lm                      the paper's cure, PLM-PGHC

The recipe is the paper's, but for four departures: see docs/results.md. If a run stops, the
same command continues it.
"""

# What this file teaches: a remedy changes one of three things, which are the data, the position
# ids, and the distribution that the loss is taken over. The rest is ordinary fine-tuning, in
# three parts: the settings, one step, and the loop.
#
# Shapes:  B rows in a batch    L the longest row    V views of a row (see pghc.py)

if __name__ == "__main__":
    import plumbing.ctrl_c  # noqa: F401  (stops quietly while torch loads)

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import evaluate
import pghc
from bert import Layout
from data import Batch, TrainingSet, Window
from plumbing import command, flags
from plumbing.devices import autocast
from plumbing.flags import flag
from plumbing.run import Run

# ---- The settings ----


class Remedy(NamedTuple):
    """One value of --debias. To try an idea of your own, add a line to REMEDIES.

    The flag's choices, its help and the training all read that table, and nothing else knows a
    remedy by name. What a remedy leaves at None happens as in plain fine-tuning.
    """

    about: str
    rewrite: Callable[[Window], Window] | None = None  # changes a window each time it is drawn
    positions: Callable[[Tensor, int], Tensor] | None = None  # draws the position ids
    mix: Callable[..., Tensor] | None = None  # mixes the prior into the model's distribution
    pos_dropout: float = 0.2  # PG's p and alpha beside this remedy, as the paper chose them
    alpha: float = 2.0
    borrow: Callable[[Window, TrainingSet], Window] | None = None  # adds text, before `rewrite`


REMEDIES = {
    "none": Remedy("no remedy"),
    "rp": Remedy("random positions", positions=pghc.random_positions, pos_dropout=0.4, alpha=4.0),
    "bp": Remedy("bias product", mix=pghc.bias_product),
    "lm": Remedy("learned mixin", mix=pghc.learned_mixin),
    # The rest are ours, not the paper's.
    "poe": Remedy("product of experts", mix=pghc.product_of_experts),
    "move": Remedy("move the answer's sentence", rewrite=data.move),
    "lineup": Remedy("move it among others of its kind", borrow=data.lineup, rewrite=data.move),
}


@dataclass
class Settings:
    """Each field is a flag: flag(its default, its help, the values that it may take)."""

    # The experiment. PG and HC go with any remedy, and are on unless they are turned off.
    split: str = flag(
        "k1",
        "train on questions answered in this sentence; k5 is the fifth or later",
        choices=["k1", "k2", "k3", "k4", "k5", "full"],
    )
    debias: str = flag(
        "lm",
        "; ".join(f"{name}: {remedy.about}" for name, remedy in REMEDIES.items()),
        choices=REMEDIES,
    )
    pg: bool = flag(True, "positional generalization: two views and a KL between them")
    hc: bool = flag(True, "hierarchical combination: read a gated sum of all layers")
    pos_dropout: float = flag(None, "PG's rate p (default: 0.2, or 0.4 with rp)", flags.SHARE)
    alpha: float = flag(None, "PG's weight (default: 2, or 4 with rp)", flags.NOT_NEGATIVE)

    # --pg-average and --context-first undo two of our departures from the paper. It leaves the
    # KL's place open. docs/results.md gives the reason for each default.
    pg_average: bool = flag(False, "eq. 6 literally: a third, averaged view carries the CE")
    kl_after_prior: bool = flag(True, "take PG's KL after the prior is mixed in, not before")
    context_first: bool = flag(False, "put the context before the question")

    # The model and the data
    model: str = flag("google-bert/bert-base-uncased", "a BERT's hub name or folder")
    train: str | None = flag(None, "training questions (default: download SQuAD's)")
    dev: str | None = flag(None, "questions to score at the end (default: download SQuAD's)")
    train_fraction: float = flag(1.0, "use this share of the split, by --seed", flags.FRACTION)
    max_length: int = flag(512, "tokens in a window", flags.LENGTH)

    # The optimiser. The rate is tiny and the epochs few, because BERT knows the language already
    # and larger steps would make it forget.
    lr: float = flag(3e-5, "Adam's highest learning rate; it falls linearly to 0", flags.POSITIVE)
    warmup: float = flag(0.0, "the share of steps over which the rate first rises", flags.SHARE)
    epochs: int = flag(2, "passes over the training windows", flags.COUNT)
    max_steps: int | None = flag(None, "train for this many steps, not --epochs", flags.COUNT)
    batch_size: int = flag(12, "windows in a step", flags.COUNT)
    seed: int = flag(0, "decides the new weights, the order and all noise", flags.SEED)

    # The second lesson, which only paraphrase.py reads
    paraphrases: str | None = flag(None, "JSON lines of {id, question, paraphrase}")
    paraphrase_loss: str = flag(
        "augment", "more examples, or a consistency loss", choices=["augment", "kl", "js"]
    )
    paraphrase_weight: float = flag(1.0, "the weight of the kl or js loss", flags.NOT_NEGATIVE)
    paraphrase_supervised: bool = flag(False, "with kl or js: the paraphrase shares the CE")

    # How the run is carried out. These may change when it is continued.
    out: str | None = flag(None, "the run folder (default: in runs/, named after the settings)")
    device: str | None = flag(None, flags.DEVICE_HELP)
    micro_batch: int | None = flag(None, "save memory: this many windows a pass", flags.COUNT)
    save_every: int = flag(1000, "steps between checkpoints", flags.COUNT)
    fp32: bool = flag(False, flags.FP32_HELP)

    def __post_init__(self) -> None:
        """Refuse what cannot work, name what would do nothing, and fill in PG's defaults."""
        flags.check(self)
        if self.pg_average and not self.pg:
            raise ValueError("--pg-average needs PG: leave out --no-pg")
        if self.paraphrase_loss != "augment" and not self.paraphrases:
            raise ValueError("--paraphrase-loss needs --paraphrases")
        if self.paraphrase_loss == "augment" and self.paraphrase_weight != 1:
            raise ValueError("--paraphrase-weight needs --paraphrase-loss kl or js")
        remedy = REMEDIES[self.debias]
        if not self.pg:
            flags.ignored(self, "with --no-pg", "pos_dropout", "alpha")
        if not self.pg_meets_prior():
            flags.ignored(self, "unless PG meets a prior", "kl_after_prior")
        if self.paraphrase_loss == "augment":
            flags.ignored(self, "without --paraphrase-loss kl or js", "paraphrase_supervised")
        if self.max_steps:
            flags.ignored(self, "with --max-steps", "epochs")
        if self.pos_dropout is None:
            self.pos_dropout = remedy.pos_dropout
        if self.alpha is None:
            self.alpha = remedy.alpha

    def pg_meets_prior(self) -> bool:
        """Only then does it matter where the KL is taken."""
        return self.pg and REMEDIES[self.debias].mix is not None

    def pass_size(self) -> int:
        """How many windows go through the model at once."""
        return self.micro_batch or self.batch_size


# ---- One step ----


class Trainer:
    """A model, its optimiser, and the step that improves it."""

    def __init__(self, s: Settings, reader: pghc.Reader, device: torch.device, precision: str):
        self.s = s
        self.device = device
        self.precision = precision  # of the matrix products; the weights stay in fp32
        # The reader is what will answer questions. The Objective around it is thrown away after
        # training, and with it the prior, the mixin's gate and the position noise.
        remedy = REMEDIES[s.debias]
        p = s.pos_dropout if s.pg else None
        self.model = pghc.Objective(
            reader, remedy.positions, remedy.mix, p, s.pg_average, s.kl_after_prior
        )
        self.model.to(device).train()  # train() switches dropout on
        self.parameters = list(self.model.parameters())
        # With no weight decay, AdamW is plain Adam. "fused" updates all the weights in one call.
        self.adam = torch.optim.AdamW(self.parameters, s.lr, weight_decay=0.0, fused=True)
        # Older GPUs use fp16, which rounds small gradients to 0 unless the loss is scaled up
        # first. In any other precision the scaler passes everything through untouched.
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss (B,), its KL alone (B,), and the log-probabilities (V, B, 2, L).

        A new span head guesses evenly among some 150 tokens, so the loss starts near ln 150 = 5.
        A low loss is no sign of reading: on k1, a model that cheats gets one too.
        """
        layout = Layout(batch.mask, batch.slots)
        with autocast(self.device, self.precision):
            # Two views through BERT: eq. 1-14
            ce, kl, log_p = self.model(batch.ids, batch.segments, layout, batch.labels, batch.prior)
        # Eq. 15:  L = L_CE + alpha * L_KL
        loss = ce + self.s.alpha * kl
        return loss, kl, log_p

    def step(self, batches: list[Batch], lr: float) -> Tensor:
        """One update of the weights. Returns the mean loss and KL, for the progress bar.

        `batches` is one batch, unless --micro-batch has split it to save memory. Gradients add
        up, so the parts give what the whole would.
        """
        # 1. Backward: which way would each weight have to move to lower the mean loss?
        n = sum(len(batch) for batch in batches)
        shown = []
        for batch in batches:
            loss, kl, _ = self.losses(batch.to(self.device))
            self.scaler.scale(loss.sum() / n).backward()
            shown.append(torch.stack([loss.sum(), kl.sum()]).detach() / n)

        # 2. Clip: shorten the whole gradient to a length of 1, so that one odd batch cannot
        # undo the pretraining. The length is only right once the scale is taken off.
        self.scaler.unscale_(self.adam)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)

        # 3. Adam keeps two running means for each weight: m of its gradient, v of the square.
        #     weight -= lr * m / sqrt(v)
        # So a weight moves by about lr whatever the size of its gradient, and by less where that
        # keeps changing sign. The scaler skips the update if fp16 overflowed, and adjusts itself.
        self.adam.param_groups[0]["lr"] = lr
        self.scaler.step(self.adam)
        self.scaler.update()

        # 4. backward() adds to the gradients that it finds, so the next step needs them cleared.
        self.adam.zero_grad()
        return torch.stack(shown).sum(dim=0)


# ---- The loop ----


def learning_rate(s: Settings, step: int, steps: int) -> float:
    """Up in a line over the warm-up, then down in a line to 0, so that the weights settle."""
    warm = int(s.warmup * steps)
    if step < warm:
        return s.lr * ((step + 1) / warm)
    return s.lr * ((steps - step) / (steps - warm))


def draw(s: Settings, windows: list[Window], step: int) -> list[Window]:
    """A step's windows. Each epoch goes through all of them once, in an order of its own.

    All chance follows from the seed and the step's number, and none from the steps before.
    That is why a run can stop anywhere, and later go on as if it had not.
    """
    epoch, i = divmod(step, math.ceil(len(windows) / s.batch_size))
    order = np.random.default_rng([s.seed, epoch]).permutation(len(windows))
    # This seeds the step's dropout, and whatever the remedy draws.
    torch.manual_seed(np.random.SeedSequence([s.seed, epoch, i + 1]).generate_state(1)[0])
    return [windows[j] for j in order[i * s.batch_size : (i + 1) * s.batch_size]]


def fit(s: Settings, run: Run, trainer: Trainer, training: TrainingSet) -> None:
    """Take all the steps. Saving, Ctrl-C, resuming and the progress bar are behind `run`."""
    steps = s.max_steps or s.epochs * math.ceil(len(training.windows) / s.batch_size)
    size = s.pass_size()
    remedy = REMEDIES[s.debias]
    for step in run.steps(steps, trainer):  # from where it stopped, if it did
        # Batches are random, not sorted by length: the Layout makes their padding free anyway.
        windows = draw(s, training.windows, step)
        if remedy.borrow:
            windows = [remedy.borrow(window, training) for window in windows]
        if remedy.rewrite:
            windows = [remedy.rewrite(window) for window in windows]
        batches = [training.batch(windows[i : i + size]) for i in range(0, len(windows), size)]
        run.log(trainer.step(batches, learning_rate(s, step, steps)))


def train(s: Settings) -> dict:
    """The whole experiment. Returns what is stored as metrics.json."""
    # 1. Read the files. Whatever is wrong with them shows now, before any time is spent.
    #     run.questions, run.dev    lists of data.Question, to train on and to score
    #     run.encoder               a data.Encoder with the model's own tokenizer
    #     run.notes                 for each file, counts of what had to be left out
    run = Run(s)
    s = run.settings  # a run that is continued keeps those that it began with

    # 2. Make the bias, and turn the questions that are left into windows of tokens.
    questions = data.select(run.questions, s.split, s.train_fraction, s.seed)
    if not questions:
        raise ValueError(f"--split {s.split} and --train-fraction leave no question to train on")
    examples = run.encoder.examples(questions, run.notes["train"])
    if not s.paraphrases:
        training, new_trainer = TrainingSet(run.encoder, examples, run.notes["train"]), Trainer
    else:  # the second lesson brings its own kind of each
        import paraphrase

        training, new_trainer = paraphrase.prepare(s, run, questions, examples)
    run.allow_answers_of(data.answer_limit(training.examples))

    with run:  # from here on, the run's folder is ours alone
        # 3. Train. The seed comes first, because the span head starts from random weights.
        torch.manual_seed(s.seed)
        reader = run.reader()  # a pghc.Reader around the pretrained BERT
        if not run.is_trained():  # it is, if an earlier start stopped during the scoring
            fit(s, run, new_trainer(s, reader, run.device, run.precision), training)

        # 4. Score on all of dev, whose answers are in every sentence: the test of reading.
        size = 2 * s.pass_size()  # with no gradients to keep, more rows fit
        notes = run.notes["dev"]
        answers = evaluate.predict(reader, run.encoder, run.dev, notes, run.precision, size)
        scores = evaluate.score_answers(run.dev, answers)
        return run.finish([answer.text for answer in answers], scores, len(questions))


def main(s: Settings) -> None:
    print(evaluate.table(train(s)))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
