"""BERT's relatives through bert.py, other readers through transformers, and mending one."""

import json
import random
import shlex
import string
import sys
from pathlib import Path

import pytest
import torch
import transformers
from conftest import CPU, INPUTS, VOCAB, write_lines
from tokenizers import ByteLevelBPETokenizer, Tokenizer, pre_tokenizers
from torch.testing import assert_close

import audit
import bert
import data
import demo
import evaluate
import train
from bert import Layout
from data import Question
from plumbing import models
from plumbing.command import parse
from plumbing.questions import read_questions

CLEAN = str(INPUTS / "clean.json")
RELATIVES = ["DistilBert", "Roberta", "XLMRoberta"]


def make_other(folder, kind, head="ForQuestionAnswering"):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    if kind == "Roberta":
        bpe = ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        bpe.train([CLEAN], 300, special_tokens=special, show_progress=False)
        size = bpe.get_vocab_size()
        bpe.save_model(str(folder))
    elif kind in ("Albert", "XLMRoberta"):  # ALBERT's does not list token_type_ids as an input
        special = (
            "<pad> <unk> [CLS] [SEP] [MASK]" if kind == "Albert" else "<s> <pad> </s> <unk> <mask>"
        )
        pieces = [*special.split(), "▁", "▁I", *string.printable[:94]]
        size = len(pieces)
        tokenizer = getattr(transformers, kind + "Tokenizer")([(piece, -1.0) for piece in pieces])
        tokenizer.save_pretrained(folder)
    else:
        size = len(VOCAB)
        (folder / "vocab.txt").write_text("\n".join(VOCAB), "utf-8")
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    if kind == "DistilBert":
        sizes = dict(dim=16, n_layers=2, n_heads=2, hidden_dim=24)
    if "Roberta" in kind:
        sizes |= dict(max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-2)
    config = getattr(transformers, kind + "Config")(vocab_size=size, initializer_range=0.5, **sizes)
    getattr(transformers, kind + head)(config).save_pretrained(folder)
    return str(folder)


def both_ways(folder):
    """Our reader and its logits; then transformers' model, and its logits by its own tokenizer."""
    reader, encoder = models.load_trained(str(folder), CPU)
    questions = read_questions(CLEAN)[0]
    b = encoder.batch([encoder.windows(e)[0] for e in encoder.examples(questions)])
    ours = reader(b.ids, b.segments, Layout(b.mask))[0].mT[b.mask]
    auto = transformers.AutoModelForQuestionAnswering
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    more = {"return_token_type_ids": model.config.model_type in ("electra", "albert")}
    texts = [q.text for q in questions], [q.context for q in questions]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    output = model(**tokenizer(*texts, padding=True, return_tensors="pt", **more))
    return reader, ours, model, torch.stack(output[:2], dim=-1)[b.mask]


@pytest.mark.parametrize("kind", [*RELATIVES, "Electra", "Albert"])
def test_a_reader_gives_the_logits_of_transformers_and_reads_long_text(tmp_path, kind):
    _, ours, _, theirs = both_ways(make_other(tmp_path, kind))
    assert_close(ours, theirs, atol=1e-3, rtol=0)
    long = [Question("q", "who?", "Rome is old. " * 300, ["Rome"], [(0, 4)])]
    assert (
        evaluate.predict(*models.load_trained(str(tmp_path), CPU), long)[0].text in long[0].context
    )


@pytest.mark.parametrize("kind", RELATIVES)
def test_a_relative_has_the_gradients_of_transformers(tmp_path, kind):
    reader, ours, model, theirs = both_ways(make_other(tmp_path, kind))
    for logits in ours, theirs:
        logits.square().mean().backward()
    source = models.Source(str(tmp_path))
    found = bert.to_hugging_face({k: p.grad for k, p in reader.bert.named_parameters()})
    expected = {k: p.grad for k, p in model.base_model.named_parameters()}
    expected[models.POSITIONS] = expected[models.POSITIONS][source.unused :]
    assert_close(models.renamed(found, source.names), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", RELATIVES)
def test_a_relative_trains_without_transformers_and_loads_in_it(run, tmp_path, monkeypatch, kind):
    folder = make_other(tmp_path / "theirs", kind)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        for debias in train.REMEDIES:
            f1 = run(model=folder, debias=debias, dev=CLEAN, out=str(tmp_path / debias))["f1"]
            again = evaluate.Settings([str(tmp_path / debias)], dev=CLEAN)
            assert evaluate.evaluate(again)["f1"] == f1
    _, ours, model, theirs = both_ways(tmp_path / "lineup")
    assert type(model).__name__ == kind + "ForQuestionAnswering"
    assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert not torch.allclose(ours, both_ways(folder)[1], atol=1e-2)
    with pytest.raises(ValueError):  # its HC would be left out
        transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "lm")


@pytest.mark.parametrize("kind", ["Roberta", "XLMRoberta"])
def test_a_word_with_its_space_stays_in_its_sentence_and_the_first_has_no_tell(tmp_path, kind):
    encoder = models.load_trained(make_other(tmp_path, kind), CPU)[1]
    text = "It is old. It is old."
    q = Question("q", "?", text, ["It"], [(11, 13)])
    for movable in False, True:
        (e,) = encoder.examples([q], movable)
        assert e.answer[0] == e.passage.bounds[1]
        assert evaluate.cut(text, e.passage, *e.answer) == ("It", 11)
    first, second = e.passage.ids.reshape(2, -1).tolist()
    assert first == second


def test_a_tokenizer_like_robberts_keeps_each_answers_first_letter(tmp_path):
    """It splits at spaces first, and so has no space to take off a word's offsets."""
    make_other(tmp_path, "Roberta")
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    steps = [pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel(), pre_tokenizers.Punctuation()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "It is in the mill."
    assert "he" in [text[a:b] for a, b in tokenizer.encode(text).offsets]  # the reported fault
    passage = models.load_trained(str(tmp_path), CPU)[1].passages([text])[text]
    assert evaluate.cut(text, passage, *data.label(passage, 9, 17)) == ("the mill", 9)


def test_training_refuses_another_architecture_with_a_next_step(run, tmp_path):
    with pytest.raises(ValueError, match="electra.*Mend the data"):
        run(model=make_other(tmp_path / "theirs", "Electra"))


def test_the_audits_advice_works_when_pasted(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = make_other(Path("-my  reader"), "Roberta")
    rng = random.Random(0)
    file = write_lines(Path("-my data"), [demo.make_up(rng, i, 0) for i in range(60)])
    audit.main(audit.Settings(file, [model], sample=3))
    training, comparing = (shlex.split(line) for line in capsys.readouterr().out.splitlines()[-2:])
    assert (training[1], comparing[1]) == ("train.py", "audit.py")

    metrics = train.train(parse(train.Settings, "", training[2:]))
    assert (metrics["train_questions"], metrics["count"]) == (54, 6)
    assert (metrics["config"]["debias"], metrics["config"]["model"]) == ("lineup", f"./{model}")
    assert "a tenth of the contexts are held out" in capsys.readouterr().err
    result = audit.audit(parse(audit.Settings, "", comparing[2:]))
    assert [row["name"] for row in result["settings"]] == [f"./{model}", "lineup on full"]
    assert result["probe"]["count"] == 6 and "advice" not in result
    assert both_ways(metrics["config"]["out"])[2].config.model_type == "roberta"
    assert "runs/mended-2" in audit.audit(audit.Settings(file))["data"]["remedy"]


def test_another_reader_needs_a_head_and_transformers(tmp_path, monkeypatch):
    folder = make_other(tmp_path, "Electra", head="Model")
    with pytest.raises(ValueError, match="lacks a trained span head"):
        models.load_trained(folder, CPU)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"needs transformers: pip install.*\[readers\]"):
        models.load_trained(folder, CPU)


def test_another_readers_span_head_stays_in_fp32(tmp_path, windows):
    reader, encoder = models.load_trained(make_other(tmp_path, "Electra"), CPU)
    b = encoder.batch(windows)
    with torch.autocast("cpu", torch.bfloat16):
        logits = reader(b.ids, b.segments, Layout(b.mask))[0][0, :, :9]
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("kind", ["Bert", "Electra"])
def test_a_tokenizer_larger_than_its_model_is_refused(tmp_path, kind):
    make_other(tmp_path, kind)
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCAB, "more"]), "utf-8")
    with pytest.raises(ValueError, match="more tokens than the model"):
        models.load_trained(str(tmp_path), CPU)


def test_a_models_own_code_is_never_run(tmp_path):
    folder = make_other(tmp_path, "Electra")
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "theirs.C", "AutoModelForQuestionAnswering": "theirs.M"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "auto_map": classes}))
    with pytest.raises(ValueError, match="custom code"):
        models.load_trained(folder, CPU)
    assert not (tmp_path / "ran").exists()
