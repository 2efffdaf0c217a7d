"""A reader to call from Python, and a whole file of questions."""

import json
import logging
import math
import os
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import INPUTS, write_lines
from huggingface_hub.utils import are_progress_bars_disabled
from test_readers import make_other

import ask
import evaluate
from plumbing.command import parse
from plumbing.reading import read_values


class Odds(torch.nn.Module):
    """Gives each token fixed odds of being the start, and the same of being the end."""

    def __init__(self, encoder, odds):
        super().__init__()
        self.table = torch.nn.Parameter(torch.full([encoder.tokenizer.get_vocab_size()], -30.0))
        for token, value in odds.items():
            self.table.data[encoder.tokenizer.token_to_id(token)] = math.log(value)

    def forward(self, ids, segments, layout):
        return self.table[ids][:, None].repeat(1, 2, 1), None


@pytest.fixture
def asker(encoder):
    return lambda odds, **changes: ask.Asker(
        Odds(encoder, odds), ask.Asking(**vars(replace(encoder, **changes))), "fp32"
    )


def test_scores_are_products_of_probabilities_that_include_no_answer(asker):
    reader = asker({"rome": 5, "oslo": 2, "[CLS]": 3, "who": 99})
    found = reader(question="Who?", context="Rome and Oslo", top_k=4, handle_impossible_answer=True)
    expected = [("Rome", 0.25, 0, 4), ("Rome and Oslo", 0.1, 0, 13), ("", 0.09, 0, 0)]
    assert [tuple(a.values()) for a in found] == [
        pytest.approx(a) for a in [*expected, ("Oslo", 0.04, 9, 13)]
    ]
    short = reader(question="Who?", context="Rome and Oslo", top_k=2, max_answer_len=2)
    assert [a["answer"] for a in short] == ["Rome", "Oslo"]


@pytest.mark.parametrize("trained, given, said", [(0, None, "Rome"), (1, None, ""), (1, 0, "Rome")])
def test_a_run_that_learned_to_abstain_does_so_by_default(asker, trained, given, said):
    reader = asker({"rome": 1, "[CLS]": 2}, abstains=bool(trained))
    assert reader("Who?", "Rome", handle_impossible_answer=given)["answer"] == said


def test_answers_are_whole_words_and_distinct_across_windows(asker):
    context = "the " * 30 + "Qzx " + "the " * 30 + "Oslo " + "the " * 30 + "qzx"
    found = asker({"##z": 3, "oslo": 4}, max_length=24)("Who?", context, top_k=2, max_answer_len=3)
    assert [(a["answer"].lower(), context[a["start"] : a["end"]].lower()) for a in found] == [
        ("qzx", "qzx"),
        ("oslo", "oslo"),
    ]
    assert [a["score"] for a in found] == pytest.approx([2 * 0.3**2, 0.4**2])


def test_a_long_context_is_read_with_little_overlap(asker):
    encoder = asker({}).encoder
    (example,) = encoder.examples(ask.as_questions("who?", "rome " * 1000))
    assert [(w.start, w.stop) for w in encoder.windows(example)] == [
        (0, 507),
        (379, 886),
        (758, 1000),
    ]


def test_lists_in_give_lists_out(asker, monkeypatch):
    monkeypatch.setattr(ask, "AT_ONCE", 10)
    reader, texts = asker({"rome": 1, "oslo": 1}), ["in Rome", "Oslo", " ", "to Rome"]
    found = reader(question=["Who?"] * 4, context=texts)
    assert [a["answer"] for a in found] == ["Rome", "Oslo", "", "Rome"]
    assert reader([{"question": "Who?", "context": text} for text in texts]) == found
    assert (
        reader(["Who?"], "Oslo") == [reader({"question": "Who?", "context": "Oslo"})] == found[1:2]
    )
    assert reader([], []) == [] and len(reader("Who?", "Oslo", top_k=5)) == 1
    for wrong in (["a", "b"], ["c"]), ("a", 5), ("a",):
        with pytest.raises(ValueError):
            reader(*wrong)


@pytest.mark.parametrize("kind", ["Roberta", "Electra"])
def test_a_library_call_prints_nothing_and_changes_no_setting(tmp_path, capfd, kind):
    def settings():
        levels = [logging.getLogger(name).level for name in ("huggingface_hub", "transformers")]
        bars = are_progress_bars_disabled(), transformers.logging.is_progress_bar_enabled()
        state = torch.get_rng_state().tolist(), torch.backends.cuda.cudnn_sdp_enabled()
        return dict(os.environ), levels, bars, state, torch.is_grad_enabled()

    folder = make_other(tmp_path, kind)
    before, _ = settings(), capfd.readouterr()
    assert ask.load(folder)(question="Who?", context="Rome")["answer"] == "Rome"
    assert capfd.readouterr() == ("", "") and settings() == before


def test_weights_that_are_cast_once_give_what_autocast_gives(qa_model, monkeypatch):
    each_time = replace(ask.load(qa_model, fp32=True), precision="bf16")
    monkeypatch.setattr("plumbing.devices.best_precision", lambda _: "bf16")
    once = ask.load(qa_model)
    assert once.reader.bert.layers[0].up.weight.dtype == torch.bfloat16
    assert once("Who?", "Alice built Rome.", top_k=3) == each_time(
        "Who?", "Alice built Rome.", top_k=3
    )


@pytest.mark.parametrize("count", [1, 3])
def test_a_file_of_new_questions_is_answered_and_can_be_scored(run, base, tmp_path, capsys, count):
    flat = str(INPUTS / "flat.jsonl")
    run(train=flat, dev=flat, split="full", pg=False, max_steps=60, lr=3e-3)
    rows = [{k: row[k] for k in ("id", "question", "context")} for row in read_values(flat, "")]
    ask.main(
        parse(
            ask.Settings,
            "",
            [base["out"], "--questions", write_lines(tmp_path / "new", rows[:count])],
        )
    )
    (tmp_path / "p").write_text(out := capsys.readouterr().out)
    assert list(json.loads(out.splitlines()[0])) == ["id", "answer", "score", "start", "end"]
    m = evaluate.evaluate(evaluate.Settings(predictions=str(tmp_path / "p"), dev=flat))
    assert m["exact_match"] == pytest.approx(100 * count / 3)


def test_the_installed_name_works_in_a_clone_too():
    from pghc.ask import load

    assert load.__code__ == ask.load.__code__


def test_a_run_is_asked_in_its_own_windows_and_another_reader_in_the_pipelines(run, base, qa_model):
    run(max_length=500)
    assert [ask.load(name).encoder.max_length for name in (base["out"], qa_model)] == [500, 384]


def test_a_document_is_tokenized_once_for_all_its_questions(asker, monkeypatch):
    monkeypatch.setattr(ask, "AT_ONCE", 1)
    reader = asker({"rome": 1})
    one, two = (answer.example for _, answer in reader.read(ask.as_questions(["a", "b"], "Rome")))
    assert one.passage is two.passage


def test_a_flag_may_stand_between_the_model_and_the_question():
    s = parse(ask.Settings, "", ["model", "--file", "text", "Who?"])
    assert (s.run, s.question, s.text, s.file) == ("model", "Who?", None, "text")
