"""Windows with no answer: unanswerable questions, and most of a long document."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from conftest import CPU, INPUTS, write_lines

import audit
import data
import demo
import evaluate
import pghc
from data import Question, TrainingSet
from plumbing import models
from plumbing.questions import read_questions


def asking(context, answer, id="q", question="who?"):
    at = context.index(answer or "")
    return Question(
        id, question, context, [answer] * bool(answer), [(at, at + len(answer))] if answer else []
    )


def text(encoder, window):
    return encoder.tokenizer.decode(window.example.passage.ids[window.start : window.stop].tolist())


def test_squad_2s_rule_and_rows():
    files = dict(
        predictions=str(INPUTS / "squad2-predictions.json"), dev=str(INPUTS / "squad2.jsonl")
    )
    m = evaluate.evaluate(evaluate.Settings(**files))
    assert (m["exact_match"], m["count"], m["notes"]["predictions"]) == (80, 5, {})
    rows = [line.split() for line in evaluate.table(m).splitlines()[-3:-1]]
    assert rows == [
        "has an answer 4 75.00 75.00 60.0%".split(),
        "no answer 1 100.00 100.00 40.0%".split(),
    ]
    questions = [
        asking("Ada left.", None),
        asking("Ada left.", "Ada")._replace(answers=["Ada", "."]),
    ]
    assert evaluate.score(questions, ["Ada", ""], [0, None])["f1"] == 0


class Doubter(torch.nn.Module):
    """It gives "paris" 9, and [CLS] 10 unless the context opens with that word."""

    def __init__(self, encoder):
        super().__init__()
        self.paris = torch.nn.Parameter(torch.tensor(float(encoder.tokenizer.token_to_id("paris"))))

    def forward(self, ids, segments, layout):
        logits = 9.0 * (ids == self.paris)
        logits[:, 0] = 10.0 * (ids[:, 4] != self.paris)
        return logits[:, None].repeat(1, 2, 1), None


def test_a_reader_abstains_only_where_a_file_lets_it_and_all_windows_agree(encoder):
    encoder = replace(encoder, max_length=16)  # windows start at tokens 0, 5 and 10
    asked = [asking("rome " * n + "Paris" + " oslo" * (19 - n), "Paris") for n in (3, 5)]
    assert [a.text for a in evaluate.predict(Doubter(encoder), encoder, asked)] == ["Paris"] * 2
    answers = evaluate.predict(Doubter(encoder), encoder, [*asked, asking("Rome", None)])
    assert [(a.text, a.start) for a in answers] == [("", None), ("Paris", 25), ("", None)]


def test_the_audit_shows_a_reader_that_abstains_by_position(encoder, tmp_path, monkeypatch):
    answers = [{"text": "Paris", "answer_start": 6}]
    rows = [
        dict(question="who?", context=f"Rome. Paris. Oslo {i}.", answers=answers) for i in range(30)
    ]
    monkeypatch.setattr(audit, "load_trained", lambda *_: (Doubter(encoder), encoder))
    for more, gap in ([], 0), ([rows[0] | {"answers": []}], 100):
        s = audit.Settings(write_lines(tmp_path / "x", rows + more), ["a", "b"])
        assert audit.audit(s)["probe"]["gap"] == gap


def test_abstaining_is_learned_and_stored(run, base):
    file = str(INPUTS / "unanswerable.json")
    m = run(train=file, dev=file, split="full", debias="none", max_steps=60, lr=3e-3)
    assert (m["exact_match"], m["unanswerable"]["count"]) == (100, 1)
    assert models.load_trained(base["out"], CPU)[1].abstains


@pytest.fixture
def mixed(encoder):
    """Made-up paragraphs, answered in sentence 1 three times in four. Each is also unanswerable."""
    rng = random.Random(0)
    rows = [demo.make_up(rng, i, i % 4 == 0) for i in range(300)]
    asked = [asking(row["context"], row["answers"]["text"][0], row["id"]) for row in rows]
    both = [q for one in asked for q in (one, one._replace(id=-1 - one.id, answers=[], spans=[]))]
    return TrainingSet(encoder, encoder.examples(both))


@pytest.mark.parametrize("debias", ["move", "lineup"])
def test_a_remedy_leaves_no_sign_of_whether_there_is_an_answer(mixed, encoder, debias):
    torch.manual_seed(0)
    signs = {True: Counter(), False: Counter()}
    for window in mixed.epoch(0, 0) + mixed.epoch(0, 1):
        after = data.move(window) if debias == "move" else data.lineup(window, mixed)
        old, new = (text(encoder, w).split(".") for w in (window, after))
        signs[window.example.answerable].update(
            untouched=old == new,
            opens_alike=old[0] == new[0],
            borrowed=not after.example.passage.offsets.any(),
        )
        assert bool(mixed.batch([after]).labels.any()) == window.example.answerable
    assert 100 < signs[True]["untouched"] < 400
    assert signs[False] == pytest.approx(signs[True], abs=45)  # of 600


def test_a_lineup_keeps_the_sentence_that_nearly_answers(encoder):
    asked = [asking(f"{name} has a car. Rome.", name, name) for name in demo.PEOPLE]
    asked.append(asking("Alice. Bruno built the tower. Clara.", None, question="who built it?"))
    training = TrainingSet(encoder, encoder.examples(asked))
    (window,) = (w for w in training.epoch(0, 0) if not w.example.answerable)
    shown = text(encoder, data.lineup(window, training))
    assert "bruno built the tower" in shown and "has a car" in shown


def test_the_prior_does_not_count_against_no_answer(mixed):
    b = mixed.batch(mixed.epoch(0, 0))
    real = b.labels[:, 0] > 0
    mixed_in = pghc.bias_product(torch.zeros_like(b.prior), 10 * b.prior)
    lead = mixed_in.gather(-1, b.labels[..., None])[real] - mixed_in[real, :, :1]
    assert lead.mean().item() == pytest.approx(0, abs=1e-4) and lead.max() > 1


def test_a_split_keeps_its_share_of_the_unanswerable():
    asked = [
        asking("Ada. Bob. Eve. Kim.", name) for name in ("Ada", "Bob", "Eve", "Kim", None)
    ] * 400
    kept = Counter(bool(q.answers) for q in data.select(asked, "k1", 1.0, 0))
    assert kept == {True: 400, False: pytest.approx(100, abs=25)}


@pytest.fixture
def paper(encoder):
    """60 sentences of 5 tokens, in windows of 27 that advance by 13. Each is asked about."""
    context = " ".join(f"Rome {i}." for i in range(100, 160))
    asked = [asking(context, str(i), i) for i in range(100, 160)]
    encoder = replace(encoder, max_length=32)
    return TrainingSet(encoder, encoder.examples(asked))


def test_an_epoch_has_every_window_with_an_answer_and_a_few_others_drawn_anew(paper):
    every = [w for e in paper.examples for w in paper.encoder.windows(e)]
    holding = Counter((w.example.id, text(paper.encoder, w)) for w in every if w.answer())
    others = []
    for epoch in paper.epoch(0, 0), paper.epoch(0, 1):
        rows = [((w.example.id, text(paper.encoder, w)), w.answer()) for w in epoch]
        assert Counter(row for row, answer in rows if answer) == holding
        others.append({row for row, answer in rows if not answer})
        assert Counter(id for id, _ in others[-1]) == dict.fromkeys(range(100, 160), data.OTHERS)
        assert len(epoch) == paper.per_epoch < len(every) / 3
    assert len(others[0] & others[1]) < len(others[0]) / 2


def test_the_remedies_keep_a_long_documents_answers_in_their_windows(paper):
    torch.manual_seed(0)
    encoder, changed = paper.encoder, Counter()
    for window in paper.epoch(0, 0):
        for name, after in ("move", data.move(window)), ("lineup", data.lineup(window, paper)):
            b = paper.batch([after])
            first, last = b.labels[0]
            label = encoder.tokenizer.decode(b.ids[0, first : last + 1].tolist())
            assert label == (str(window.example.id) if window.answer() else "")
            if after is not window and not window.answer() and name == "lineup":
                assert str(window.example.id) not in text(encoder, after)
            changed[name] += text(encoder, after) != text(encoder, window)
    assert changed["move"] > 0.7 * paper.per_epoch and changed["lineup"] > 0.1 * paper.per_epoch


def test_long_documents_are_shown_by_fifths_too():
    context = " ".join(f"Rome {i}." for i in range(100, 200))
    asked = [asking(context, str(i)) for i in range(100, 200)]
    m = evaluate.score(asked, ["110"] * 100, [context.index("110")] * 100)
    assert "0-20% of the way 20 5.00 5.00 100.0%" in " ".join(evaluate.table(m).split())
    assert "of the way" not in evaluate.table(evaluate.score(asked[:9], ["x"] * 9, [0] * 9))


def test_the_held_out_tenth_is_whole_contexts_and_is_kept(run, base, tmp_path):
    rng = random.Random(0)
    rows = [demo.make_up(rng, i, i % 4) for i in range(20)]
    rows += [row | {"id": -1 - row["id"], "answers": []} for row in rows]
    file = write_lines(tmp_path / "x", rows)
    m = run(train=file, dev=None, split=None)
    held = read_questions(tmp_path / "run/held-out.json")[0]
    assert (m["train_questions"], m["count"], len({q.context for q in held})) == (36, 4, 2)
    assert sorted(held) == sorted(data.hold_out(read_questions(file)[0])[1])
    assert json.loads((tmp_path / "run/predictions.json").read_bytes()).keys() == {
        q.id for q in held
    }
