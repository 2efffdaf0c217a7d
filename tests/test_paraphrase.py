"""Distances, alignment, training with paraphrases, and making them."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from conftest import INPUTS, ROOT, command, flags, loss_and_gradients, paired, trainer, write_lines
from torch.testing import assert_close

import data
import evaluate
import paraphrase
from bert import Layout
from plumbing.questions import read_questions, read_reworded
from plumbing.reading import read_values

CLEAN = str(INPUTS / "clean.json")


def test_distances():
    p, q = [0.5, 0.25, 0.25], [0.125, 0.125, 0.75]

    def kl(a, b):
        return sum(x * math.log(x / y) for x, y in zip(a, b, strict=True))

    m = [0.3125, 0.1875, 0.5]
    js = (kl(p, m) + kl(q, m)) / 2
    expected = dict(kl=(kl(p, q) + kl(q, p)) / 2, js=js**0.5, js_divergence=js)
    expected["wasserstein"] = 0.375 * 2 + 0.125 * 1  # mass times distance, into the last token
    found = paraphrase.mean_distances([(torch.tensor([p, p]).log(), torch.tensor([q, q]).log())])
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["kl", "js"])
def test_identical_questions_cost_nothing(still_model, encoder, windows, kind):
    found = []
    for reworded in {}, {i: w.example.question for i, w in enumerate(windows)}:
        t = trainer(still_model, pg=False, paraphrase_loss=kind)
        found.append(loss_and_gradients(t, paired(encoder, windows, reworded)))
    assert_close(*found)  # which also fails on NaN


@pytest.mark.parametrize("kind", ["kl", "js"])
@pytest.mark.parametrize("supervised", [False, True])
def test_the_loss_is_ce_plus_weighted_consistency(still_model, encoder, windows, supervised, kind):
    options = dict(paraphrase_loss=kind, paraphrase_weight=500, paraphrase_supervised=supervised)
    t = trainer(still_model, debias="none", pg=False, **options)
    b = paired(encoder, [windows[0], windows[3]], {1: [50, 51]})
    logits = t.model.reader(b.ids, b.segments, Layout(b.mask))[0].double()
    ce = [torch.nn.functional.cross_entropy(*row) for row in zip(logits, b.labels, strict=True)]
    p, q = (logits[i][:, b.context[i]].softmax(dim=-1) for i in (1, 2))
    kl = ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 4
    if kind == "js":
        m = (p + q) / 2
        kl = ((p * (p / m).log()).sum() + (q * (q / m).log()).sum()) / 4
    expected = (ce[0] + ((ce[1] + ce[2]) / 2 if supervised else ce[1]) + 500 * kl) / 2
    assert t.step([b], 0.1)[0].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("context_first", [False, True])
@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize("length", [1, 24])
def test_context_tokens_stay_aligned(encoder, windows, context_first, move, length):
    encoder = replace(encoder, max_length=48, context_first=context_first)
    example = windows[1].example
    training = paraphrase.PairedSet(encoder, [example], {example.id: [50] * length})
    cut = encoder.windows(example, training.room(example))
    assert cut[0].stop == 48 - 3 - max(length, len(example.question))
    b = training.batch([data.move(w) for w in cut] if move else cut)
    assert len(cut) > 2 and b.ids.shape[1] == 48 and b.origin.tolist() == list(range(len(cut)))
    logits = (b.ids / 20)[None, :, None].repeat(1, 1, 2, 1)  # a score that follows the token
    assert paraphrase.consistency(logits, b.context, b.origin, "kl").abs().max() < 1e-6
    logits[:, : len(cut)] = logits[:, : len(cut)].roll(1, -1)  # one token off must show
    assert paraphrase.consistency(logits, b.context, b.origin, "kl").min() > 1e-2
    assert_close(*b.ids.gather(1, b.labels).chunk(2))


@pytest.fixture
def rows(made_up):
    questions = read_questions(made_up)[0]
    return [dict(id=q.id, question=q.text, paraphrase="the " + q.text) for q in questions]


@pytest.mark.parametrize("debias", ["none", "rp", "bp", "lm", "poe", "move", "lineup"])
@pytest.mark.parametrize("kind, steps", [("augment", 7), ("kl", 4), ("js", 4)])
def test_training_combines_with_everything(run, rows, tmp_path, debias, kind, steps):
    rows[4]["paraphrase"], rows[8]["question"] = rows[4]["question"].upper(), "Why?"
    file = write_lines(tmp_path / "p", rows[1:])
    m = run(paraphrases=file, paraphrase_loss=kind, debias=debias, max_steps=None, epochs=1)
    assert m["steps"] == steps  # 15 questions, 12 with a paraphrase, in fours
    assert m["notes"]["paraphrases"] == {"unpaired": 1, "unchanged": 1, "other_question": 1}


def test_a_file_that_matches_nothing_is_an_error(run, rows, tmp_path):
    with pytest.raises(ValueError, match="matches none"):
        run(paraphrases=write_lines(tmp_path / "p", [rows[0] | {"id": "other"}]))


def test_pairing_and_measuring(qa_model, made_up, rows, tmp_path):
    def measure(other):
        file = write_lines(tmp_path / "other", other)
        s = evaluate.Settings([qa_model], dev=made_up, paraphrased=file)
        return paraphrase.evaluate_reworded(s)["paraphrase"]

    flat = read_values(made_up, "")
    same = measure(flat[::-1])
    assert same["changed"] == 0 and same["original"] == pytest.approx(same["paraphrased"])
    assert [same[k] for k in ("kl", "js", "wasserstein")] == pytest.approx([0] * 3, abs=1e-5)
    other = [row | {"question": "the " + row["question"]} for row in flat]
    by_id, by_order = measure(other), measure([row | {"id": f"x{row['id']}"} for row in other])
    assert by_id == by_order == measure(rows) and by_id["kl"] > 0 < by_id["changed"]
    assert measure([row | {"id": row["id"] + 1} for row in other]) == by_id  # shared by chance
    assert "60 pairs" in paraphrase.table(by_id) and measure(other[:7])["count"] == 7
    with pytest.raises(ValueError, match="does not reword"):
        measure([other[0] | {"context": "x " + other[0]["context"]}])


def test_a_question_never_gets_the_paraphrase_of_another(tmp_path):
    """One context, and its questions in a new order, under the old ids or new ones."""

    def write(name, order, prefix):
        answers = dict(a="Ada", b="Oslo", c="1721", d="1721")
        rows = [
            {"id": prefix + str(n), "question": q, "context": "Ada, Oslo, 1721."}
            | {"answers": [{"text": answers[q], "answer_start": 0}]}
            for n, q in enumerate(order)
        ]
        return write_lines(tmp_path / name, rows)

    questions = read_questions(write("dev", "abcd", ""))[0]
    for prefix in "", "x":
        with pytest.raises(ValueError, match="the same ids, or order"):
            read_reworded(write("other", "badc", prefix), questions)
    pairs, notes = read_reworded(write("other", "ab", ""), questions)
    assert ({i: q.text for i, q in pairs.items()}, notes["unpaired"]) == ({0: "a", 1: "b"}, 2)


def test_translation_continues_after_a_kill(tmp_path, monkeypatch, capsys):
    seen = []

    def translate(texts):
        seen.extend(texts)
        return [text.replace("When", "Quand é") for text in texts]

    monkeypatch.setattr(paraphrase, "load_translators", lambda *_: [translate])
    out = tmp_path / "p.jsonl"
    s = paraphrase.Settings(CLEAN, ["fr"], str(out), batch_size=2)
    paraphrase.main(s)
    assert "33.3% left unchanged" in capsys.readouterr().out
    whole = out.read_bytes()
    out.write_bytes(whole[:-9])
    paraphrase.main(s)
    assert out.read_bytes() == whole and len(seen) == 4
    with pytest.raises(ValueError, match="another --out"):
        paraphrase.main(replace(s, pivots=["de"]))
    out.write_bytes(b"someone's notes")
    with pytest.raises(ValueError, match="another --out"):
        paraphrase.main(s)
    assert out.read_bytes() == b"someone's notes"


def test_the_default_translator_refuses_a_language_that_it_cannot_write(tmp_path):
    with pytest.raises(ValueError, match="not zh: add --translator 'Helsinki"):
        paraphrase.main(paraphrase.Settings(CLEAN, ["zh", "nl"], str(tmp_path / "out")))
    assert not (tmp_path / "out").exists()


def test_two_translations_cannot_share_a_file(tmp_path, monkeypatch):
    out, link = tmp_path / "p.jsonl", tmp_path / "sub/../p.jsonl"
    (tmp_path / "sub").mkdir()

    def translate(texts):
        with pytest.raises(ValueError, match="another process is writing"):
            paraphrase.main(paraphrase.Settings(CLEAN, ["de"], str(link)))
        return texts

    monkeypatch.setattr(paraphrase, "load_translators", lambda *_: [translate])
    paraphrase.main(paraphrase.Settings(CLEAN, ["fr"], str(out)))
    assert len(out.read_text().splitlines()) == out.read_text().count("en>fr>en") == 3


def test_the_chain_runs_real_marian_models_and_tags_where_needed(tmp_path, monkeypatch):
    """Random weights in OPUS-MT's own format: this checks the plumbing, not the Dutch."""
    import sentencepiece

    text = [q.text for q in read_questions(CLEAN)[0]]
    with open(spm := str(tmp_path / "spm"), "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text), model_writer=file, model_type="char", minloglevel=2
        )
    for leg, tags in ("en-zh", [">>cmn_Hans<<", ">>yue<<"]), ("zh-nl", []), ("nl-en", []):
        vocab = {t: i for i, t in enumerate(["</s>", "<unk>", "<pad>", *tags, *"▁abcdefgh"])}
        (tmp_path / "vocab").write_text(json.dumps(vocab))
        tokenizer = transformers.MarianTokenizer(spm, spm, str(tmp_path / "vocab"))
        tokenizer.save_pretrained(tmp_path / leg)
        sizes = dict(layers=1, ffn_dim=8, attention_heads=1)
        sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        config = transformers.MarianConfig(
            vocab_size=len(vocab), d_model=8, pad_token_id=2, decoder_start_token_id=2, **sizes
        )
        transformers.MarianMTModel(config).save_pretrained(tmp_path / leg)
    calls, generate = [], transformers.MarianMTModel.generate

    def spy(self, **options):
        calls.append((Path(self.name_or_path).name, options["input_ids"][0, 0].item()))
        return generate(self, **options | {"max_length": 5})

    monkeypatch.setattr(transformers.MarianMTModel, "generate", spy)
    out, translator = str(tmp_path / "out"), str(tmp_path / "{source}-{target}")
    paraphrase.main(paraphrase.Settings(CLEAN, ["zh", "nl"], out, translator))
    assert [name for name, _ in calls] == ["en-zh", "zh-nl", "nl-en"] and calls[0][1] == 3
    assert {row["id"] for row in read_values(out, "")} == {"a", "b", "c"}


def test_the_first_lessons_commands_hand_over_and_load_once(base, rows, tmp_path):
    file = write_lines(tmp_path / "p", rows)
    line = [
        sys.executable,
        "-X",
        "importtime",
        ROOT / "train.py",
        *flags(base),
        "--paraphrases",
        file,
    ]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = re.findall(r"\| +(train|plumbing.run)$", done.stderr, re.MULTILINE)
    assert loaded == ["plumbing.run"]
    assert "paraphrases" in json.loads(Path(base["out"], "metrics.json").read_bytes())["sha256"]
    done = command("evaluate.py", "--run", base["out"], "--dev", base["dev"], "--paraphrased", file)
    assert "60 pairs" in done.stdout


def test_augment_trains_on_the_paraphrases_own_words(run, rows, tmp_path, encoder, monkeypatch):
    monkeypatch.setattr("train.fit_and_score", lambda s, inputs, training, kind: training)
    examples = run(paraphrases=write_lines(tmp_path / "p", rows)).examples
    openings = [encoder.tokenizer.id_to_token(e.question[0]) for e in examples]
    assert openings == ["what"] * 15 + ["the"] * 15


def test_each_side_is_marked_on_its_own_answers_to_the_paired_questions():
    questions = read_questions(CLEAN)[0]
    flat = torch.zeros(2, 1)
    before = [evaluate.Answer(q.answers[0], 0, flat, 0.5, None, None) for q in questions]
    after = [evaluate.Answer(text, 0, flat, 0.25, None, None) for text in ("ilse brandt.", "never")]
    found = paraphrase.compare(questions, before, {1: questions[1], 2: questions[2]}, after)
    assert found["original"] == {"exact_match": 100, "f1": 100, "confidence": 0.5}
    assert found["paraphrased"] == {"exact_match": 50, "f1": 50, "confidence": 0.25}
    assert found["changed"] == 50
