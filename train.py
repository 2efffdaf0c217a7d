"""Fine-tune BERT on a biased slice of SQuAD, then see whether it learned to read.

    text -> tokens -> encoder -> span scores -> loss -> answer: this file runs it all

    python train.py --split k1 --debias none    the disease
    python train.py --split k1 --debias lm      the paper's cure, PLM-PGHC
    python train.py --recipe fast               our own cure, in one short epoch
    python train.py --recipe best               that cure, in two full ones

The default recipe is the paper's, but for four departures: see docs/results.md. If a run stops,
the same command continues it.
"""

# What this file teaches: a remedy changes one of three things, which are the data, the position
# ids, and the distribution that the loss is taken over. The rest is ordinary fine-tuning, in
# four parts: the settings, one step, the loop, and the whole experiment.
#
# Shapes:  B rows in a batch    L the longest row    V views of a row (see pghc.py)

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import evaluate
import pghc
from bert import Layout
from data import Batch, Encoder, Example, Question, TrainingSet, Window
from plumbing import command, devices, downloads, folders, models
from plumbing.command import flag
from plumbing.notes import Notes, say
from plumbing.questions import read_questions, write_questions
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
    mix: pghc.Mix | None = None  # mixes the prior into the model's distribution
    pos_dropout: float = 0.2  # PG's p and alpha beside this remedy, as the paper chose them
    alpha: float = 2.0
    borrow: Callable[[Window, TrainingSet], Window] | None = None  # adds text, before `rewrite`
    with_pghc: bool = False  # are PG and HC on beside it, unless they are turned off?


REMEDIES = {
    "none": Remedy("no remedy"),
    # The paper adds PG and HC to each of these three.
    "rp": Remedy(
        "random positions",
        positions=pghc.random_positions,
        pos_dropout=0.4,
        alpha=4.0,
        with_pghc=True,
    ),
    "bp": Remedy("bias product", mix=pghc.bias_product, with_pghc=True),
    "lm": Remedy("learned mixin", mix=pghc.LearnedMixin, with_pghc=True),
    # The rest are not the paper's.
    "poe": Remedy("product of experts", mix=pghc.product_of_experts),
    "move": Remedy("move the answer's sentence", rewrite=data.move),
    "lineup": Remedy("move it among others of its kind", borrow=data.lineup, rewrite=data.move),
}


class Recipe(NamedTuple):
    """One value of --recipe. The defaults are the paper's.

    Its rate is tiny and its epochs few, because BERT knows the language already and larger steps
    would make it forget. docs/results.md has what each change to it brings.
    """

    # These four have flags, which overrule them.
    lr: float = 3e-5
    warmup: float = 0.0
    epochs: int = 2
    batch_size: int = 12

    # The share of the stack, from the embeddings up, that does not learn. The backward pass is
    # two thirds of a step, and it stops where that begins.
    frozen: float = 0.0
    # Dropout keeps a model from learning its examples by heart, which takes more than one look.
    dropout: bool = True
    # The size of a line-up in each equal stretch of the run. Most of what there is to learn is
    # which words of a sentence answer the question, and that needs no other sentence.
    rivals: tuple[int, ...] = (3,)


RECIPES = {
    "paper": Recipe(),
    "fast": Recipe(1e-4, 0.1, 1, 32, frozen=0.3, dropout=False, rivals=(0, 0, 0, 1, 3)),
    "best": Recipe(8e-5, 0.1, 2, 32, rivals=(1, 3, 3, 3)),
}


@dataclass
class Settings:
    """Each field is a flag: flag(its default, its help, the values that it may take)."""

    # The experiment. PG and HC can go with any remedy.
    split: str = flag(
        None,
        "train on questions answered in this sentence; k5 is the fifth or later "
        "(default: k1, or full with --train)",
        choices=["k1", "k2", "k3", "k4", "k5", "full"],
    )
    debias: str = flag(
        None,
        "; ".join(f"{name}: {remedy.about}" for name, remedy in REMEDIES.items())
        + " (default: lm, or lineup with --train or a recipe of ours)",
        choices=REMEDIES,
    )
    pg: bool = flag(None, "positional generalization: two views and a KL (default with rp, bp, lm)")
    hc: bool = flag(None, "hierarchical combination: read all layers (default with rp, bp, lm)")
    pos_dropout: float = flag(None, "PG's rate p (default: 0.2, or 0.4 with rp)", command.SHARE)
    alpha: float = flag(None, "PG's weight (default: 2, or 4 with rp)", command.NOT_NEGATIVE)

    # --pg-average and --context-first undo two of our departures from the paper. It leaves the
    # KL's place open. docs/results.md gives the reason for each default.
    pg_average: bool = flag(False, "eq. 6 literally: a third, averaged view carries the CE")
    kl_after_prior: bool = flag(None, "take PG's KL after the prior is mixed in (the default)")
    context_first: bool = flag(False, "put the context before the question")

    # The model and the data
    model: str = flag("google-bert/bert-base-uncased", "a BERT, RoBERTa or DistilBERT")
    train: str | None = flag(None, "training questions (default: download SQuAD's)")
    dev: str | None = flag(None, "questions to score (default: SQuAD's, or a tenth of --train)")
    train_fraction: float = flag(1.0, "use this share of the split, by --seed", command.FRACTION)
    max_length: int = flag(512, "tokens in a window", command.LENGTH)

    # The optimiser. The recipe fills in what is left out; the figures in brackets are the paper's.
    recipe: str = flag("paper", "train as the paper does, fast, or for F1", choices=RECIPES)
    lr: float = flag(None, "Adam's highest rate; it falls linearly to 0 (3e-5)", command.POSITIVE)
    warmup: float = flag(None, "the share of steps over which it first rises (0)", command.SHARE)
    epochs: int = flag(None, "passes over the training windows (2)", command.COUNT)
    max_steps: int | None = flag(None, "train this many steps, whatever --epochs", command.COUNT)
    batch_size: int = flag(None, "windows in a step (12)", command.COUNT)
    seed: int = flag(0, "decides the new weights, the order and all noise", command.SEED)

    # The second lesson, which only paraphrase.py reads
    paraphrases: str | None = flag(None, "JSON lines of {id, question, paraphrase}")
    paraphrase_loss: str = flag(
        "augment", "more examples, or a consistency loss", choices=["augment", "kl", "js"]
    )
    paraphrase_weight: float = flag(1.0, "the weight of the kl or js loss", command.NOT_NEGATIVE)
    paraphrase_supervised: bool = flag(False, "with kl or js: the paraphrase shares the CE")

    # How the run is carried out. These may change when it is continued.
    out: str | None = flag(None, "the run folder (default: in runs/, named after the settings)")
    device: str | None = flag(None, command.DEVICE_HELP)
    micro_batch: int | None = flag(None, "save memory: windows a pass (MPS: 4)", command.COUNT)
    save_every: int = flag(1000, "steps between checkpoints", command.COUNT)
    fp32: bool = flag(False, command.FP32_HELP)

    def __post_init__(self) -> None:
        """Fill in the defaults that depend on other settings, and refuse what cannot work."""
        command.check(self)
        for name in "lr", "warmup", "epochs", "batch_size":
            if getattr(self, name) is None:
                setattr(self, name, getattr(RECIPES[self.recipe], name))
        if self.debias is None:  # lm is the paper's; where the lean is natural, lineup does better
            is_papers = self.recipe == "paper" and not self.train
            self.debias = folders.as_it_began(self.out, "debias", "lm" if is_papers else "lineup")
        remedy = REMEDIES[self.debias]
        tunes_pg = self.pg_average or self.pos_dropout is not None or self.alpha is not None
        defaults = {
            # k1 makes the bias on purpose. Nobody wants that done to their own data unasked.
            "split": "full" if self.train else "k1",
            "pg": remedy.with_pghc or tunes_pg,
            "hc": remedy.with_pghc,
            "kl_after_prior": True,
        }
        for name, default in defaults.items():
            if getattr(self, name) is None:  # a stopped run in --out goes on as it began
                setattr(self, name, folders.as_it_began(self.out, name, default))
        if self.pos_dropout is None:
            self.pos_dropout = remedy.pos_dropout
        if self.alpha is None:
            self.alpha = remedy.alpha
        if self.pg_average and not self.pg:
            raise ValueError("--pg-average needs PG: leave out --no-pg")
        if self.paraphrase_loss != "augment" and not self.paraphrases:
            raise ValueError("--paraphrase-loss needs --paraphrases")
        if self.paraphrase_loss == "augment" and self.paraphrase_weight != 1:
            raise ValueError("--paraphrase-weight needs --paraphrase-loss kl or js")

    def deciding(self) -> dict[str, Any]:
        """The settings that decide the result. Runs that agree on these are one experiment."""
        idle = ["out", "device", "micro_batch", "save_every", "fp32"]
        if not (self.pg and REMEDIES[self.debias].mix):
            idle.append("kl_after_prior")  # it matters only where PG meets a prior
        if self.recipe == "paper":
            idle.append("recipe")  # it adds nothing to the other settings
        return {name: value for name, value in asdict(self).items() if name not in idle}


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
        recipe = RECIPES[s.recipe]
        self.model.to(device).train(recipe.dropout)  # all that train() does here is switch dropout
        stack = [reader.bert.embeddings, *reader.bert.layers]  # from the bottom up
        for part in stack[: round(recipe.frozen * len(stack))]:
            part.requires_grad_(False)
        self.parameters = [weight for weight in self.model.parameters() if weight.requires_grad]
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
        with devices.autocast(self.device, self.precision):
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
            loss, kl, _ = self.losses(devices.send(batch, self.device, self.s.max_length))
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


def draw(s: Settings, training: TrainingSet, step: int) -> list[Window]:
    """A step's windows.

    All chance follows from the seed and the step's number, and none from the steps before.
    That is why a run can stop anywhere, and later go on as if it had not.
    """
    epoch, i = divmod(step, math.ceil(training.per_epoch / s.batch_size))
    # This seeds the step's dropout, and whatever the remedy draws.
    torch.manual_seed(np.random.SeedSequence([s.seed, epoch, i + 1]).generate_state(1)[0])
    return training.epoch(s.seed, epoch)[i * s.batch_size : (i + 1) * s.batch_size]


def fit(s: Settings, run: Run, trainer: Trainer, training: TrainingSet) -> None:
    """Take all the steps. Saving, Ctrl-C, resuming and the progress bar are behind `run`."""
    steps = s.max_steps or s.epochs * math.ceil(training.per_epoch / s.batch_size)
    size = devices.pass_size(trainer.device, s.batch_size, s.micro_batch)
    remedy = REMEDIES[s.debias]
    rivals = RECIPES[s.recipe].rivals
    for step in run.steps(steps):  # from where it stopped, if it did
        # Batches are random, not sorted by length: the Layout makes their padding free anyway.
        windows = draw(s, training, step)
        if remedy.borrow:
            training.rivals = rivals[len(rivals) * step // steps]
            before, windows = windows, [remedy.borrow(window, training) for window in windows]
            run.count_unchanged(remedy.borrow, before, windows)
        if remedy.rewrite:
            before, windows = windows, [remedy.rewrite(window) for window in windows]
            run.count_unchanged(remedy.rewrite, before, windows)
        batches = [training.batch(windows[i : i + size]) for i in range(0, len(windows), size)]
        run.log(trainer.step(batches, learning_rate(s, step, steps)))


# ---- The whole experiment ----


class Inputs(NamedTuple):
    """All that a run reads. Whatever is wrong with it shows before any time is spent."""

    questions: list[Question]  # to train on
    examples: list[Example]  # the same, in tokens
    dev: list[Question]  # to score
    source: models.Source  # the pretrained model
    encoder: Encoder  # with that model's own tokenizer
    files: dict[str, str | Path]  # a run is known by its settings and by what is in these
    notes: dict[str, Notes]  # for each file, counts of what had to be left out


def read_inputs(s: Settings) -> Inputs:
    """Read the files, and make the bias."""
    if s.out:
        folders.check_folder(Path(s.out))
    files: dict[str, str | Path] = {"train": s.train or downloads.squad("train")}
    everything, train_notes = read_questions(files["train"])
    if s.dev or not s.train or folders.as_it_began(s.out, "dev", None):
        files["dev"] = s.dev or downloads.squad("dev")
        dev, dev_notes = read_questions(files["dev"])
    else:  # SQuAD would say nothing about the user's own questions
        everything, dev = data.hold_out(everything)
        dev_notes = Notes("held out")
        if not everything:
            raise ValueError(f"{s.train} has one context, so none can be held out: give --dev")
        say(f"with no --dev, a tenth of the contexts are held out to score: {len(dev):,} questions")

    questions = data.select(everything, s.split, s.train_fraction, s.seed)
    if not questions:
        raise ValueError(f"--split {s.split} and --train-fraction leave no question to train on")
    if len(questions) < len(everything):
        chosen = f"--split {s.split}, --train-fraction {s.train_fraction:g}"
        say(f"training on {len(questions):,} of {len(everything):,} questions ({chosen})")

    source = models.Source(s.model)
    encoder = source.encoder(s.max_length, s.context_first)
    remedy = REMEDIES[s.debias]
    examples = encoder.examples(questions, movable=bool(remedy.borrow or remedy.rewrite))
    notes = {"dev": dev_notes, "train": train_notes}
    return Inputs(questions, examples, dev, source, encoder, files | source.files(), notes)


def fit_and_score(s: Settings, inputs: Inputs, training: TrainingSet, kind: type[Trainer]) -> dict:
    """Train, save the model, and score it. Returns what is stored as metrics.json."""
    encoder, notes = inputs.encoder, inputs.notes
    encoder.max_answer = data.answer_limit(training.examples)
    encoder.abstains = training.abstains
    notes["train"].add("no_window", training.left_out)
    notes["train"].add_all(encoder.too_long(training.examples))

    folder = folders.Folder(s.out, s.deciding(), inputs.files)
    began_in = "fp32" if s.fp32 else folder.precision
    device, precision = devices.prepare(s.device, began_in, s.micro_batch or s.batch_size)
    with folder.claim(device, precision):  # from here on, the run's folder is ours alone
        if "dev" not in inputs.files:  # kept, so that other models can be scored on the same
            write_questions(folder.path / folders.HELD_OUT, inputs.dev)
        if folder.is_trained():  # it is, if an earlier start stopped during the scoring
            reader, encoder = models.load_trained(str(folder.path), device)
        else:
            torch.manual_seed(s.seed)  # first, because the span head starts from random weights
            reader = devices.place(inputs.source.reader(s.hc), device)
            trainer = kind(s, reader, device, precision)
            with Run(folder.path, trainer.model, trainer.adam, trainer.scaler, s.save_every) as run:
                fit(s, run, trainer, training)
                inputs.source.save(folder.path, reader, encoder)

        # All of dev, whose answers are in every sentence, is the test of reading. With no
        # gradients to keep, more rows fit in a pass.
        size = 2 * devices.pass_size(device, s.batch_size, s.micro_batch)
        answers = evaluate.predict(reader, encoder, inputs.dev, precision, size)
        notes["dev"].add_all(encoder.too_long([answer.example for answer in answers]))
        metrics = evaluate.score_answers(inputs.dev, answers)
        metrics |= {"notes": notes, "train_questions": len(inputs.questions)}
        return folder.finish({a.example.id: a.text for a in answers}, metrics, asdict(s))


def train(s: Settings) -> dict:
    """Text becomes windows of tokens, and those become a model and its marks."""
    if s.paraphrases:
        raise ValueError("paraphrases are the second lesson's: call paraphrase.train_reworded")
    inputs = read_inputs(s)
    training = TrainingSet(inputs.encoder, inputs.examples)
    return fit_and_score(s, inputs, training, Trainer)


def main(s: Settings) -> None:
    print(evaluate.table(train(s)))


if __name__ == "__main__":
    # With --paraphrases the command is the second lesson's, which builds on this file.
    command.run(main, Settings, __doc__, paraphrases="paraphrase:main_train")
