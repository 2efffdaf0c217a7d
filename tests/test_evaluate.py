"""Decoding, the official measures, and the commands that read a model."""

import json
import os
from dataclasses import replace

import pytest
import torch
from conftest import INPUTS, command

import ask
import evaluate
import plot
import scorer
from data import Question
from plumbing import models
from plumbing.command import parse
from plumbing.questions import read_questions


@pytest.mark.parametrize(
    "said, truths, em, f1",
    [
        ("The  Cat!", ["cat"], 1, 1),
        ("black cat", ["dog", "a big black dog"], 0, 0.4),
        ("black cat", ["black", "black cat", "cat dog"], 1, 1),  # the best truth, wherever it is
        ("an owl and a theatre", ["owl and theatre"], 1, 1),
        ("cat cat", ["cat"], 0, 2 / 3),
        ("1914–18", ["191418"], 0, 0),  # only ASCII punctuation goes
        ("the", ["."], 1, 0),  # as the official script scores two empty answers
        (None, ["."], 0, 0),
    ],
)
def test_official_measures(said, truths, em, f1):
    assert scorer.em_and_f1(said, truths) == pytest.approx((em, f1))


def test_best_spans_against_trying_them_all():
    torch.manual_seed(0)
    logits, context = torch.randn(40, 2, 70), torch.zeros(40, 70, dtype=torch.bool)
    context[:, 5:60] = True
    for (start, end), *found in zip(
        logits.tolist(), *evaluate.best_spans(logits, context), strict=True
    ):
        spans = [(start[i] + end[j], i, j) for i in range(5, 60) for j in range(i, min(i + 30, 60))]
        assert [x.item() for x in found] == pytest.approx(max(spans))


class Pointer(torch.nn.Module):
    """A reader that points at one token id wherever it is, and harder still at [CLS]."""

    def __init__(self, id):
        super().__init__()
        self.id = torch.nn.Parameter(torch.tensor(float(id)))

    def forward(self, ids, segments, layout):
        logits = 9.0 * (ids == self.id) + 20.0 * (ids == 2)
        return logits[:, None].repeat(1, 2, 1), None


@pytest.mark.parametrize("context_first", [False, True])
@pytest.mark.parametrize("before, after", [(0, 90), (45, 45), (90, 0)])
def test_the_answer_is_found_in_any_window(encoder, context_first, before, after):
    encoder = replace(encoder, max_length=24, context_first=context_first)
    context = "rome  " * before + "PARIS\u0301" + " oslo" * after
    asked = [Question("q", "paris?", context, [], [])]
    reader = Pointer(encoder.tokenizer.token_to_id("paris"))
    (answer,) = evaluate.predict(reader, encoder, asked, batch_size=3)
    assert (answer.text, answer.start) == ("PARIS\u0301", 6 * before)
    assert answer.log_p.argmax(dim=1).tolist() == [before, before]
    assert answer.confidence == pytest.approx(8103.08 / (8103.08 + 90))  # e^9 against 90 of e^0


def test_a_token_in_two_windows_keeps_its_higher_logit(encoder):
    """Windows of tokens 0-10 and 5-15. The first's end logits are ln 3, and all others 0."""

    class ByWindow(Pointer):
        def forward(self, ids, segments, layout):
            end = (1 + 2 * (ids == self.id).any(dim=1, keepdim=True)).log().expand(ids.shape)
            return torch.stack([0 * end, end], dim=1), None

    reader = ByWindow(encoder.tokenizer.token_to_id("paris"))
    asked = [Question("q", "who?", "paris" + " rome" * 15, [], [])]
    (answer,) = evaluate.predict(reader, replace(encoder, max_length=16), asked)
    assert answer.log_p[1].exp().tolist() == pytest.approx([3 / 38] * 11 + [1 / 38] * 5)
    assert answer.confidence == pytest.approx((1 / 16 + 3 / 38) / 2)


def test_dev_takes_the_earliest_sentence_among_its_answers():
    q = Question("q", "?", "One. Two. Three.", ["Three", "Two"], [(10, 15), (5, 8)])
    rows = evaluate.score([q], ["One"], [0])["by_sentence"]
    assert rows["2"]["count"] == 1 and rows["1"]["predicted_share"] == 100


def score(tmp_path, name, predictions):
    (tmp_path / "p").write_text(json.dumps(predictions))
    dev = str(INPUTS / f"{name}.json")
    return evaluate.evaluate(evaluate.Settings(predictions=str(tmp_path / "p"), dev=dev))


def test_a_predictions_file(tmp_path):
    m = score(tmp_path, "integer-ids", {"1": "1721", "2": "Brandt", "9": "x"})
    assert (m["exact_match"], m["f1"], m["count"]) == pytest.approx((100 / 3, 500 / 9, 3))
    assert m["after_first"]["f1"] == pytest.approx(100 / 3)
    assert [row["count"] for row in m["by_sentence"].values()] == [1, 1, 1, 0, 0]
    assert m["notes"]["predictions"] == {"missing": 1, "unknown": 1}
    assert evaluate.table(m).splitlines()[2].split() == ["2", "1", "0.00", "66.67", "33.3%"]


def test_chinese_is_marked_by_character_and_english_never():
    files = [str(INPUTS / name) for name in ("chinese-f1-predictions.json", "chinese-f1.jsonl")]
    m = evaluate.evaluate(evaluate.Settings(predictions=files[0], dev=files[1]))
    assert (m["exact_match"], m["f1"]) == (0, 75)
    assert scorer.em_and_f1("「みずうみ」の NHK", ["みずうみの nhk。"]) == (1, 1)
    assert scorer.em_and_f1("大元", ["大元通制"], "The code was called 大元通制 in Chinese.") == (
        0,
        0,
    )


def test_an_id_with_two_predictions_is_refused(tmp_path):
    (tmp_path / "p").write_text('{"a": "1721", "b": "x", "a": "1722"}')
    with pytest.raises(ValueError, match="2 predictions for the id 'a'"):
        evaluate.score_file(str(tmp_path / "p"), [])


def test_a_long_answer_that_was_learned_can_be_given(run, base, qa_model):
    file = str(INPUTS / "long-answer.jsonl")
    assert run(train=file, dev=file, split="full", max_steps=60, lr=1e-2, pg=False)["f1"] == 100
    assert evaluate.evaluate(evaluate.Settings([base["out"]], dev=file))["f1"] == 100
    other = evaluate.evaluate(evaluate.Settings([qa_model], dev=file))
    assert other["notes"]["dev"] == {"long_answers": 1}


def test_escape_codes_are_shown_not_obeyed(qa_model, tmp_path, capsys):
    (tmp_path / "text").write_text("a\x1b[2Jb \x9b1mc \u202ed.", "utf-16")
    ask.main(ask.Settings(qa_model, "Who?", None, str(tmp_path / "text")))
    out = capsys.readouterr().out
    assert r"a\x1b[2Jb \x9b1mc \u202ed." in out and out.replace("\n", "").isprintable()


def test_one_question_under_two_ids_is_scored_twice(tmp_path):
    m = score(tmp_path, "same-question-two-ids", {"a": "1721", "b": "1721"})
    assert (m["count"], m["exact_match"]) == (2, 50)


@pytest.mark.parametrize(
    "predictions, message",
    [({"z": "x"}, "answers none"), ({"a": 1}, "'a': 'text' should be str"), ([], "answers none")],
)
def test_wrong_predictions_files(tmp_path, predictions, message):
    with pytest.raises(ValueError, match=message):
        score(tmp_path, "clean", predictions)


def test_evaluation_has_no_prior_and_no_noise(run, base, tmp_path):
    trained = run(debias="rp", context_first=True, max_length=30)
    reader, encoder = models.load_trained(base["out"], torch.device("cpu"))
    assert (encoder.context_first, encoder.max_length) == (True, 30)
    dev = read_questions(base["dev"])
    one, two = (evaluate.predict(reader.train(), encoder, dev[0]) for _ in "12")
    assert all(torch.equal(a.log_p, b.log_p) for a, b in zip(one, two, strict=True))
    assert evaluate.score_answers(dev[0], one)["f1"] == trained["f1"]
    # With the weights all but frozen, no way of training may leave a trace in the answers.
    answers = set()
    for debias in "none", "rp", "bp", "lm", "poe":
        run(debias=debias, hc=True, lr=1e-30, out=str(tmp_path / debias))
        answers.add((tmp_path / debias / "predictions.json").read_bytes())
    assert len(answers) == 1


def test_the_command_offline_and_in_an_ascii_locale(run, base, tmp_path):
    dev = str(INPUTS / "whitespace-and-accents.json")
    trained = run(dev=dev)
    env = os.environ | dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0", HF_HUB_OFFLINE="1")
    done = command("evaluate.py", "--run", base["out"], "--dev", dev, "--json", env=env)
    assert json.loads(done.stdout)["by_sentence"] == trained["by_sentence"]
    (tmp_path / "text").write_text("Søren built it.", "utf-8-sig")
    done = command("ask.py", base["out"], "Who?", "--file", tmp_path / "text", env=env)
    assert done.returncode == 0 and "S\\xf8ren" in done.stdout


def test_ask(qa_model, capsys):
    text = "Alice built Rome. Bruno built Oslo. Clara left."
    ask.main(ask.Settings(qa_model, "Who built Oslo?", text))
    answer, _, _, *rows = capsys.readouterr().out.splitlines()
    assert answer and answer in text and rows[1].endswith("Bruno built Oslo.")
    assert sum(float(row.split()[1][:-1]) for row in rows) == pytest.approx(100, abs=0.2)


def test_a_prediction_is_placed_at_the_occurrence_nearest_the_truth(tmp_path):
    context = "Ada left. Bob came. Eve sat. Ada ran. Kim fell. Ada."
    (tmp_path / "p").write_text('{"q": "Ada"}')
    metrics, _ = evaluate.score_file(
        tmp_path / "p", [Question("q", "?", context, ["ran"], [(33, 36)])]
    )
    assert metrics["by_sentence"]["4"]["predicted_share"] == 100


def test_escape_codes_in_a_files_name_are_shown_not_obeyed(run, tmp_path, capsys):
    name = tmp_path / "a\x1b[2Jb"
    name.write_bytes((INPUTS / "shifted-offsets.json").read_bytes())
    run(train=str(name), split="full", out=f"{name}-run")
    plot.main(plot.Settings([f"{name}-run"], f"{name}.svg"))
    with pytest.raises(SystemExit):
        parse(evaluate.Settings, "", [str(name)])
    said = "".join(capsys.readouterr())
    assert said.count(r"a\x1b[2Jb") == 4 and "\x1b[2J" not in said


def test_several_runs_give_one_table_with_the_mean_and_spread_of_seeds(run, made_up, tmp_path):
    changes = [{}, {"debias": "none"}, {"seed": 1}]
    metrics = [run(**c, out=str(tmp_path / str(i))) for i, c in enumerate(changes)]
    found = evaluate.evaluate(evaluate.Settings([m["config"]["out"] for m in metrics], dev=made_up))
    a, plain, b = (m["f1"] for m in metrics)
    header, runs, *_, last = evaluate.side_by_side(found["settings"]).splitlines()
    assert header.endswith("lm + PGHC on k1   none on k1") and runs.split() == ["runs", "2", "1"]
    assert (
        last.split() == f"all 60 {(a + b) / 2:.1f} +- {abs(a - b) / 2**0.5:.1f} {plain:.1f}".split()
    )
