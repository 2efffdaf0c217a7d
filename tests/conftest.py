"""A tiny random BERT and made-up questions, so that the tests need no data set."""

import json
import os
import random
import string
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import BertConfig, BertForQuestionAnswering, BertModel

import demo
import paraphrase
import train
from plumbing import devices, models
from plumbing.questions import read_questions

ROOT = Path(__file__).parent.parent
INPUTS = ROOT / "tests/inputs"
CPU = torch.device("cpu")
WORDS = " ".join(demo.PEOPLE + demo.VERBS + demo.COLORS + demo.THINGS).lower().split()
WORDS += "who what color and built the tower paris rome oslo".split()
LETTERS = string.ascii_lowercase + string.digits + "ø"
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *LETTERS]
VOCAB += ["##" + letter for letter in LETTERS] + WORDS
torch.set_num_threads(1)  # the models are too small to share out
os.environ["OMP_NUM_THREADS"] = "1"  # nor in the commands that the tests start


def make_model(folder, kind=BertModel, vocab=VOCAB, **changes):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
    model = kind(BertConfig(vocab_size=len(vocab), **sizes | changes))
    with torch.no_grad():  # fresh biases and norms are all alike, which would hide a mix-up
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(vocab), "utf-8")
    return str(folder)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return str(path)


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def command(script, *arguments, **options):
    line = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, errors="replace", **options)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def qa_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("qa"), BertForQuestionAnswering)


@pytest.fixture(scope="session")
def still_model(tmp_path_factory):
    """No dropout, so that two ways of computing a step can be compared."""
    rates = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return make_model(tmp_path_factory.mktemp("still"), **rates)


@pytest.fixture(scope="session")
def made_up(tmp_path_factory):
    """60 questions, 15 in each of four sentences."""
    rng = random.Random(0)
    rows = [demo.make_up(rng, i, i % 4) for i in range(60)]
    return write_lines(tmp_path_factory.mktemp("data") / "questions.jsonl", rows)


@pytest.fixture
def encoder(model):
    return models.Source(model).encoder(512, context_first=False)


@pytest.fixture
def windows(encoder):
    """Rows of several lengths."""
    names = ["clean", "first-and-last-token", "same-question-two-ids"]
    files = [read_questions(INPUTS / f"{name}.json") for name in names]
    return [w for file in files for e in encoder.examples(file[0]) for w in encoder.windows(e)]


@pytest.fixture
def base(model, made_up, tmp_path):
    """Settings for a run of a few steps."""
    files = dict(model=model, train=made_up, dev=made_up, out=str(tmp_path / "run"))
    return files | dict(split="k1", debias="lm", max_steps=3, batch_size=4, lr=1e-3, device="cpu")


@pytest.fixture
def run(base):
    def run(**changes):
        s = train.Settings(**base | changes)
        return paraphrase.train_reworded(s) if s.paraphrases else train.train(s)

    return run


def trainer(model, device=CPU, precision="fp32", quick=True, **changes):
    """With paraphrase_loss among the changes, it is the second lesson's."""
    torch.manual_seed(0)
    paired = "paraphrase_loss" in changes
    s = train.Settings(**changes, paraphrases="x" if paired else None)
    reader = models.Source(model).reader(s.hc)
    kind = paraphrase.PairedTrainer if paired else train.Trainer
    return kind(s, devices.place(reader, device) if quick else reader, device, precision)


def paired(encoder, windows, reworded, prior=None):
    """A batch in which these windows' questions have paraphrases: {place in windows: tokens}."""
    windows = [w._replace(example=w.example._replace(id=i)) for i, w in enumerate(windows)]
    training = paraphrase.PairedSet(encoder, [w.example for w in windows], reworded)
    training.prior = prior
    return training.batch(windows)


def loss_and_gradients(t, batch):
    torch.manual_seed(1)
    loss = t.losses(batch.to(t.device))[0].mean()
    t.scaler.scale(loss).backward()
    return loss.detach().cpu(), gradients(t)


def gradients(t):
    return torch.cat([p.grad.flatten() for p in t.parameters]).cpu()
