"""The audit of data, the probe, and its intervals."""

import json
import random
import shlex
import shutil
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from conftest import INPUTS, write_lines

import audit
import demo
import evaluate
import plot
import train
from data import Encoder, Question
from plumbing.command import parse
from plumbing.folders import group_by_setting
from plumbing.questions import read_questions

CLEAN = str(INPUTS / "clean.json")


def question(context, answer):
    at = context.index(answer)
    return Question("q", "who?", context, [answer], [(at, at + len(answer))])


def test_chance_is_that_of_the_nearer_fair_writer():
    """Sentences of 5 and 15 characters. A context of one sentence offers no choice."""
    context = "Ada. Bobby ran home."
    found = audit.audit_data([question(context, "Ada"), question("Eve.", "Eve")])
    assert found["by_sentence"]["bins"]["1"] == {"share": 100, "chance": 50}
    assert (found["by_sentence"]["skew"], found["by_sentence"]["count"]) == (50, 1)
    # A tenth of the way into its sentence: at character 1.5, or else at 9.5 of 20.
    assert [row["chance"] for row in found["by_place"]["bins"].values()] == [50, 0, 50, 0, 0]
    assert not found["biased"]  # one answer proves nothing
    found = audit.audit_data([question(context, "ran")])
    assert found["by_sentence"]["bins"]["2"] == {"share": 100, "chance": 75}


def invented(rng, count, sentences, length, place=None, wordings=1, across=False):
    """Answers of `length` words at most, put anywhere, or else in the sentence `place`."""
    questions = []
    for _ in range(count):
        parts = [
            [f"{'x' * rng.randint(1, 8)}{rng.random()}"[:12] for _ in range(rng.randint(5, 15))]
            for _ in range(rng.randint(*sentences))
        ]
        parts = [["Wo" + first, *rest, "ordinary."] for first, *rest in parts]
        words = sum(parts, [])
        among = words if across else rng.choice(parts) if place is None else parts[place]
        n = min(length, len(among))
        first = rng.randint(0, len(among) - n)
        before = words[:first] if across else sum(parts[: parts.index(among)], []) + among[:first]
        start, answer = len(" ".join([*before, ""])), " ".join(among[first : first + n])
        spans = [(start, start + len(answer))]
        questions += [Question("q", "?", " ".join(words), [answer], spans)] * wordings
    return questions


def test_fair_data_is_seldom_called_biased():
    rng, alarms = random.Random(0), []
    shapes = product([(1, 1), (1, 4), (3, 3), (6, 12)], [1, 6, 99], [1, 4], [False, True])
    for sentences, length, wordings, across in list(shapes) * 6:
        fair = invented(rng, rng.choice([10, 60]), sentences, length, None, wordings, across)
        alarms.append("No sign" not in audit.audit_data(fair)["verdict"])
    assert np.mean(alarms) <= 0.02  # the stated 1 in 100, and the luck of 288 trials


@pytest.mark.parametrize("place", [0, -1])
def test_contexts_that_offer_no_choice_do_not_water_a_bias_down(place):
    rng = random.Random(0)
    found = audit.audit_data(invented(rng, 50, (20, 20), 1, place) + invented(rng, 300, (1, 1), 1))
    assert found["biased"] and found["curable"] and found["by_place_unmovable"]["count"] == 300


@pytest.mark.parametrize("count, verdict", [(60, "A mild lean"), (400, "Biased")])
def test_the_grade_follows_the_skew(count, verdict):
    rng = random.Random(0)
    mixed = invented(rng, count, (4, 4), 1, place=0) + invented(rng, 300, (4, 4), 1)
    found = audit.audit_data(mixed)
    assert found["verdict"].startswith(verdict)
    assert found["biased"] == found["curable"] == (verdict == "Biased")


def test_no_remedy_is_named_that_would_do_nothing(tmp_path):
    answers = [{"text": "Ada", "answer_start": 0}]
    texts = [f"Ada built the old mill by the river in {year}." for year in range(60)]
    rows = [dict(question="?", context=text, answers=answers) for text in texts]
    found = audit.audit(audit.Settings(write_lines(tmp_path / "x", rows)))
    assert found["data"]["biased"] and "train.py" not in audit.audit_output.report(found)


@pytest.mark.parametrize("sentences, biased", [([0], True), ([3], True), ([0, 1, 2, 3], False)])
def test_the_verdict_on_data_and_the_command_that_it_gives(tmp_path, sentences, biased):
    rng = random.Random(0)
    rows = [demo.make_up(rng, i, rng.choice(sentences)) for i in range(200)]
    file = write_lines(tmp_path / "my file", rows)
    found = audit.audit(audit.Settings(file))["data"]
    assert found["biased"] == biased == ("remedy" in found) == ("Biased" in found["verdict"])
    if biased:
        s = parse(train.Settings, "", shlex.split(found["remedy"])[2:])
        assert (s.train, s.split, s.debias) == (file, "full", "lineup")


def test_a_probe_moves_one_sentence_and_nothing_else(encoder):
    probe = audit.Prober([encoder]).probe(question("Aa. Bb is.  Cc. Dd. Ee", "Bb"))
    assert [probe.placed(place).context for place in audit.PLACES] == [
        "Bb is. Aa. Cc. Dd. Ee",
        "Aa. Cc. Bb is. Dd. Ee",
        "Aa. Cc. Dd. Ee Bb is.",
        "Aa. Bb is. Cc. Dd. Ee",
    ]


def test_a_long_document_is_cut_to_the_answers_neighbours(encoder):
    probe = audit.Prober([encoder]).probe(
        question(" ".join(f"Rome {i}." for i in range(400)), "200")
    )
    assert probe.placed("last").context == "Rome 198. Rome 199. Rome 201. Rome 202. Rome 200."
    given = dict.fromkeys(audit.PLACES, evaluate.Answer("201", 35, None, 0, None, None))
    line = audit.for_reading("run", probe, given)
    assert (line["sentence"], line["predicted_sentence"], line["f1"]) == (201, 202, 0)


def test_what_cannot_be_probed_is_counted(encoder):
    asked = [question("Ada left. Bob came.", "Ada"), question("Eve left. Bob came.", "left. Bob")]
    asked += [question("Ada left.", "Ada"), question("Ada. Rome" + " rome" * 600 + ".", "Ada")]
    asked += [asked[0]._replace(spans=[]), asked[0]._replace(text="who else?")]
    probes, passed = audit.sample_probes(asked, [encoder], None)
    kinds = "several_sentences", "one_sentence", "too_long", "unplaced_answer", "same_answer"
    assert len(probes) == 1 and passed == dict.fromkeys(kinds, ["q"])


def test_a_long_context_is_measured_once_and_said_to_be_cut(qa_model, tmp_path, monkeypatch):
    context = " ".join(f"Rome is {i}." for i in range(100, 500))
    answers = [[{"text": str(i), "answer_start": context.index(str(i))}] for i in range(200, 210)]
    rows = [dict(question="?", context=context, answers=a) for a in answers]
    seen, tokenize = [], Encoder.tokenize
    monkeypatch.setattr(
        Encoder, "tokenize", lambda e, texts: seen.extend(texts) or tokenize(e, texts)
    )
    said = audit.audit_output.report(
        audit.audit(audit.Settings(write_lines(tmp_path / "x", rows), [qa_model]))
    )
    assert sum(len(text) > 1000 for text in seen) == 1
    assert "10 of these contexts are longer" in said and "from 5,199 characters to 64" in said


def test_the_default_sample_stops_at_its_tokens_and_fits_every_model(encoder, made_up, monkeypatch):
    questions = read_questions(made_up)[0]
    monkeypatch.setattr(audit, "TOKENS", 200)  # a context has some 60
    assert [len(audit.sample_probes(questions, [encoder], n)[0]) for n in (None, 9)] == [4, 9]
    probes, _ = audit.sample_probes(questions, [encoder, replace(encoder, max_length=60)], 9)
    assert all(probe.cut for probe in probes)


def test_the_interval_is_paired_and_has_the_textbook_width():
    rng = np.random.default_rng(0)
    hardness, noise = 100 * rng.normal(size=(1, 400)), np.tile([[1.0, 5.0]], 200)
    expected = [3 - 1.96 * 2 / 20, 3 + 1.96 * 2 / 20]  # a mean of 3, a deviation of 2, 400 of them
    assert audit.interval(hardness + noise, hardness) == pytest.approx(expected, abs=0.02)


def test_the_luck_of_the_seeds_widens_the_interval():
    seeds = np.array([[0.0], [10.0]]).repeat(50, axis=1)
    assert audit.interval(seeds, np.zeros((1, 50))) == [0, 10]
    assert audit.interval(seeds + 1, seeds, same_runs=True) == [1, 1]


@pytest.mark.parametrize(
    "places, gap, verdict",
    [
        ([90, 20, 10], 80, "heavily on position: it looks for answers at the start"),
        ([10, 20, 90], -80, "at the end"),
        ([50, 48, 45], 5, "a little on position: it looks for answers at the start"),
        ([10, 90, 10], 0, "best with the answer in the middle"),
        ([100, 0, 100], 0, "heavily on position: it does worst with the answer in the middle"),
        ([70, 70, 70], 0, "No lean is shown, though one of up to 0 F1"),
    ],
)
def test_the_verdict_on_a_model(places, gap, verdict):
    found = audit.judge(np.array([*places, 0.0])[None, :, None].repeat(40, axis=2))
    assert found["gap"] == gap and found["interval"] == [gap, gap] and verdict in found["verdict"]


@pytest.mark.parametrize("Q, unsure", [(30, 0.5), (200, 0.3), (200, 0.03)])
def test_a_fair_model_is_called_biased_one_time_in_twenty(Q, unsure):
    """Some questions are a toss-up in any place. With two sentences, the middle is the first."""
    rng, alarms = np.random.default_rng(0), []
    for _ in range(400):
        f1 = np.where(rng.random(Q) < unsure, rng.random((3, Q)) < 0.5, rng.random(Q) < 0.8)
        f1[1, : Q // 4] = f1[0, : Q // 4]
        alarms.append("leans" in audit.verdict_on(100.0 * f1))
    assert (0.02 if unsure > 0.1 else 0) <= np.mean(alarms) <= 0.07  # ties make it rarer


def test_what_could_be_hiding_and_too_few_to_tell():
    """Four questions are 10 F1 of 40, and luck alone lines up four one time in eight."""
    f1 = np.zeros((3, 40))
    f1[0, :4] = f1[1, :3] = 100
    assert "up to 20 F1 could be hiding" in audit.verdict_on(f1)
    assert "Too few" in audit.verdict_on(np.array([[100.0], [0], [0]]).repeat(29, axis=1))


def test_seeds_share_a_verdict_and_their_gaps_are_paired():
    """The seeds are 50 apart. One has no gap, and the other a gap of 30."""
    found = audit.judge(np.array([[10.0] * 4, [90, 75, 60, 0]])[..., None].repeat(40, axis=2))
    assert found["interval"] == [0, 30] and "heavily" in found["verdict"]


def test_a_difference_is_in_f1_as_written_and_in_the_gap():
    f1, base = (
        np.array(x)[None, :, None].repeat(5, axis=2) for x in ([50, 9, 30, 70], [9, 8, 6, 1])
    )
    assert audit.difference(f1, base) == {
        "f1": {"change": 69, "interval": [69, 69]},
        "gap": {"change": 17, "interval": [17, 17]},
    }


def test_an_answer_has_changed_if_its_words_differ_between_the_three_places():
    said = ["Ada|ada.|The Ada|Bob", "Ada|Bob|Ada|Ada", "Ada|Ada|Bob|Ada", "Ada|Ada|Ada|Ada"]
    rows = [
        [evaluate.Answer(text, 0, None, 0, None, None) for text in row.split("|")] for row in said
    ]
    assert audit.share_changed([dict(zip(audit.PLACES, row, strict=True)) for row in rows]) == 50


class FirstWord(torch.nn.Module):
    """The perfect cheat: it answers with the first word of the context."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, ids, segments, layout):
        return (segments.cumsum(dim=1) == 1).float()[:, None].repeat(1, 2, 1), None


def test_a_cheat_is_caught(qa_model, encoder, monkeypatch, tmp_path, capsys):
    texts = [f"Alice built. Bruno built. Clara built {i}." for i in range(40)]
    answers = [{"text": "Bruno", "answer_start": 13}]
    rows = [{"question": "who?", "context": text, "answers": answers} for text in texts]
    monkeypatch.setattr(audit, "load_trained", lambda *_: (FirstWord(), encoder))
    file, out = write_lines(tmp_path / "dev", rows), tmp_path / "answers"
    audit.main(audit.Settings(file, [qa_model], sample=30, json=True, answers=str(out)))
    probe = json.loads(capsys.readouterr().out)["probe"]
    assert (probe["gap"], probe["interval"], probe["changed"]) == (100, [100, 100], 100)
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert len(lines) == probe["count"] == 30 and lines[0]["moved"]["first"] == "Bruno"
    assert [lines[0][k] for k in ("prediction", "predicted_sentence", "sentence")] == [
        "Alice",
        1,
        2,
    ]
    audit.main(audit.Settings(file, [qa_model], answers=str(out)))  # its own file may be replaced
    assert "+100.0 [+100.0, +100.0]" in capsys.readouterr().out
    with pytest.raises(ValueError, match="another --answers"):
        audit.main(audit.Settings(file, ["cheat"], answers=file))


def test_seeds_are_grouped_compared_and_drawn(run, made_up, tmp_path):
    changes = [{}, {"pg": False, "lr": 0.02}, {"seed": 1}, {"pg": False}]
    runs = [run(**c, out=str(tmp_path / str(i)))["config"]["out"] for i, c in enumerate(changes)]
    result = audit.audit(audit.Settings(made_up, runs))
    first, second, _ = result["settings"]
    names = ["lm + PGHC on k1", "lm + HC on k1, lr=0.02", "lm + HC on k1, lr=0.001"]
    assert [s["name"] for s in result["settings"]] == names and first["runs"] == runs[::2]
    alone = [audit.audit(audit.Settings(made_up, [r]))["probe"]["f1"]["last"] for r in runs[::2]]
    assert first["probe"]["f1"]["last"] == pytest.approx(np.mean(alone))
    assert first["probe"]["spread"]["last"] == pytest.approx(np.std(alone, ddof=1))
    change = second["against_first"]["gap"]["change"]
    assert change == pytest.approx(second["probe"]["gap"] - first["probe"]["gap"])
    assert "against lm + PGHC on k1" in audit.audit_output.report(result)
    (tmp_path / "audit").write_text(json.dumps(result))
    for inputs, axis in ([str(tmp_path / "audit")], "middle"), (runs, "5+"):
        plot.main(plot.Settings(inputs, str(tmp_path / "f.svg")))
        assert all(f"<!-- {t} -->" in (tmp_path / "f.svg").read_text() for t in [*names, axis])
    files = [str(shutil.copy(tmp_path / "audit", tmp_path / name)) for name in "ab"]
    plot.main(plot.Settings(files, str(tmp_path / "f.svg")))
    assert all(f"{names[0]} ({file})" in (tmp_path / "f.svg").read_text() for file in files)

    # Only another seed is a seed: not the same folder again, nor another run with the same seed.
    assert list(group_by_setting([runs[0], f"{runs[0]}/."]).values()) == [[f"{runs[0]}/."]]
    twin = str(shutil.copytree(runs[0], tmp_path / "twin"))
    assert group_by_setting([runs[0], twin]) == {runs[0]: [runs[0]], twin: [twin]}
