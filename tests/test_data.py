"""Sentences, labels, windows, the prior, and moving a sentence."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from conftest import INPUTS, write_lines

import data
import evaluate
from data import Question
from plumbing.questions import read_questions
from plumbing.reading import read_values


def example(encoder, context, answer, question="who?"):
    at = context.index(answer)
    asked = Question("q", question, context, [answer], [(at, at + len(answer))])
    return encoder.examples([asked])[0]


def words(encoder, ids):
    return " ".join(encoder.tokenizer.id_to_token(int(i)) for i in ids)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. K. Lee joined the U.S. Navy. ", "It rose 3.5 points. ", "Why? ", "Fun!"],
        ['He said "stop." ', "They ran (fast.) ", "1990 came.[3] ", "Done."],
        ["dr. lee came. ", "she left."],
        ["Pears, figs etc. are sold.\r\n", "Émile buys them.  "],
        ["北京很大。", "上海也是。"],
        ["他写：「很老。」", "“来吧。”", '他说"好。"', "真的？！", "是!", "对。"],
        ["Figs have vitamin C. ", "It helps. ", "So does plan B. ", "The end came for C. Darwin."],
        ["Er sagte: „Gut.“ ", "Ada kam z. B. am 3. Oktober. ", "Sie war 19. ", "Er ging."],
        ["Ο Γ. Παπαδάκης ήρθε. ", "Έφυγε."],
        ["Il dit : « Oui. » ", "Ada part."],
        ["ეს არის DNA. ", "ის კარგია."],
        [
            "The lid is loose.",
            "It boils.",
            "I use java.util.List and ASP.NET at example.org. ",
            "Ok.",
        ],
        ["It opened.[note 1] ", "It shut.[3]:19 ", "Otto (r. 996) came (in 2 parts. ", "He left."],
        ["<P> It opened in 1800 . </P> ", "<P> It shut . </P>"],
        [
            "# Kettle\n",
            "Two sizes\n\n",
            "- holds a litre\n",
            "- steel body\n",
            "1. fill it\n",
            "2. Wait",
        ],
        ["ada: is it on\r\n", "bob: yes it is on and it has been on all day long\r\n", "ada: good"],
        ["Steel body\n", "Lid opens at a touch\n", "Cord winds in"],
        [
            "The old mill by the river was built for the town by\n"
            "Ada Voss, who came to the valley from the north with\nBruno. ",
            "It stands.",
        ],
        ["Oxygen gas (O\n2) and CO\n2 are in it. ", "So is water."],
        ["Он жил в 1990 гг. ", "Музей им. Ветрова открыт. ", "Да."],
        ["Նա եկավ։ ", "وہ آیا۔ ", "သူလာတယ်။ ", "ᱟᱢ᱾ ", "End."],
    ],
)
def test_sentences(sentences):
    text = "".join(sentences)
    assert [text[a:b] for a, b in pairwise([*data.sentence_starts(text), None])] == sentences


def test_sentences_in_other_languages():
    """Each id ends in the sentence of its answer."""
    questions, notes = read_questions(INPUTS / "sentences.jsonl")
    found = data.buckets(questions, [q.spans[0][0] for q in questions])
    assert found == [q.id[-1] for q in questions] and not notes


@pytest.mark.parametrize(
    "context",
    ["โรงสีนี้เก่าแก่มาก ตั้งอยู่ริมแม่น้ำตั้งแต่ปี ค.ศ. 1721 มีราเป็นคนสร้างโรงสีแห่งนี้", "and so in 1721 " * 30],
)
def test_text_without_sentence_marks_is_in_no_sentence(tmp_path, context):
    answers = [{"text": "1721", "answer_start": context.index("1721")}]
    row = {"question": "?", "context": context, "answers": answers}
    questions, notes = read_questions(write_lines(tmp_path / "x", [row]))
    m = evaluate.score(questions, ["1721"], [0])
    assert (m["f1"], m["by_sentence"]["1"]["count"], notes) == (
        100,
        0,
        {"no_id": 1, "no_sentences": 1},
    )
    assert data.select(questions, "k1", 1.0, 0) == []


@pytest.mark.parametrize("long, limit", [(1, 30), (5, 45)])
def test_the_answer_limit_follows_all_but_a_hundredth(encoder, long, limit):
    e = example(encoder, "Rome", "Rome")
    assert data.answer_limit([e] * (200 - long) + [e._replace(answer=(3, 47))] * long) == limit


def test_splits_and_fractions():
    context = "One. Two. Three. Four. Five. Six."
    starts = data.sentence_starts(context)
    questions = [Question(str(i), "?", context, ["x"], [(s, s + 2)]) for i, s in enumerate(starts)]
    picked = [[q.id for q in data.select(questions, f"k{k}", 1.0, 0)] for k in range(1, 6)]
    assert picked == [["0"], ["1"], ["2"], ["3"], ["4", "5"]]
    half, again, other = (data.select(questions, "full", 0.5, seed) for seed in (0, 0, 1))
    assert len(half) == 3 and half == again != other


@pytest.mark.parametrize("context_first", [False, True])
def test_a_row(encoder, context_first):
    encoder = replace(encoder, context_first=context_first)
    b = encoder.batch(encoder.windows(example(encoder, "Alice built Rome", "Rome")))
    expected = [
        ("[CLS] who ? [SEP] alice built rome [SEP]", "00001111", "00001110", [6, 6]),
        ("[CLS] alice built rome [SEP] who ? [SEP]", "00000111", "01110000", [3, 3]),
    ]
    bits = ["".join(str(int(x)) for x in row[0]) for row in (b.segments, b.context)]
    assert (words(encoder, b.ids[0]), *bits, b.labels[0].tolist()) == expected[context_first]


@pytest.mark.parametrize(
    "name", ["whitespace-and-accents", "first-and-last-token", "special-token-in-text"]
)
def test_labels_cover_their_answers_exactly(encoder, name):
    questions, notes = read_questions(INPUTS / f"{name}.json")
    examples = data.TrainingSet(encoder, encoder.examples(questions)).examples
    for q, e in zip(questions, examples, strict=True):
        assert evaluate.cut(q.context, e.passage, *e.answer)[0] == q.answers[0]
        assert words(encoder, encoder.batch(encoder.windows(e)).ids[0]).count("[SEP]") == 2


def test_long_context_and_long_question(encoder):
    questions, notes = read_questions(INPUTS / "long-context-long-question.json")
    examples = encoder.examples(questions)
    assert max(len(encoder.shown(e.question)) for e in examples) == 64
    assert encoder.too_long(examples)["cut_questions"] == [
        e.id for e in examples if e.question[64:]
    ]
    assert any(e.question[64:] for e in examples)
    for e in examples:
        windows = encoder.windows(e)
        assert [w.start for w in windows] == list(range(0, 128 * len(windows), 128))
        assert windows[-1].stop == len(e.passage.ids) > windows[-2].stop
        holds = [w.start <= e.answer[0] and e.answer[1] < w.stop for w in windows]
        assert (encoder.batch(windows).labels[:, 0] > 0).tolist() == holds and not all(holds)


def test_any_text_is_covered_by_windows_and_any_answer_by_its_label(encoder):
    rng, labelled = random.Random(0), 0
    pieces = [*"ab .?\n\t\u00a0\u200b\u0301\x00\ufffdé北🙂İß", "paris ", "[SEP]", ". The "]
    for _ in range(400):
        context = "".join(
            rng.choice(pieces) if rng.random() < 0.8 else chr(rng.randrange(0xD800))
            for _ in range(rng.randrange(1, 300))
        )
        start = rng.randrange(len(context))
        stop = min(start + rng.randrange(1, 20), len(context))
        encoder = replace(encoder, max_length=rng.randrange(16, 200), context_first=start % 2)
        q = Question("q", "who " * rng.randrange(80), context, ["x"], [(start, stop)])
        (e,) = encoder.examples([q])
        windows, N = encoder.windows(e), len(e.passage.ids)
        assert {t for w in windows for t in range(w.start, w.stop)} == set(range(N))
        touched = [t for t, (a, b) in enumerate(e.passage.offsets) if a < stop and start < b]
        assert e.answer == ((touched[0], touched[-1]) if touched else None)
        if not touched:
            continue
        b = encoder.batch(windows)
        assert b.ids.shape[1] <= encoder.max_length
        for w, ids, (first, last) in zip(windows, b.ids, b.labels, strict=True):
            if w.start <= touched[0] and touched[-1] < w.stop:
                assert ids[first : last + 1].tolist() == e.passage.ids[touched].tolist()
                labelled += 1
            else:
                assert first == last == 0
    assert labelled > 300


def test_a_long_context_is_stored_once_and_windowed_linearly(encoder):
    context = "Alice built the tower. " * 5000  # 20,000 words, 25,000 tokens
    asked = [Question(str(i), "who?", context, ["Alice"], [(0, 5)]) for i in range(2)]
    one, two = encoder.examples(asked)
    assert one.passage is two.passage and len(encoder.windows(one)) == 193


def test_an_answer_that_fits_no_window_is_counted(encoder):
    encoder, context = replace(encoder, max_length=16), "rome " * 30 + "oslo"
    long, short = (example(encoder, context, answer) for answer in (context, "oslo"))
    training = data.TrainingSet(encoder, [long._replace(id="long"), short])
    assert len(training.examples) == 1 and training.left_out == ["long"]


def test_the_first_answer_is_the_label_and_decides_the_split(encoder):
    q = Question("q", "who?", "Alice built. Bruno built.", ["Bruno", "Alice"], [(13, 18), (0, 5)])
    assert encoder.examples([q])[0].answer == (3, 3)
    assert [data.select([q], split, 1.0, 0) for split in ("k1", "k2")] == [[], [q]]


def test_an_answer_belongs_to_the_sentence_where_it_starts():
    q = Question("q", "who?", "Alice built. Bruno built.", ["built. Bruno"], [(6, 18)])
    assert [data.select([q], split, 1.0, 0) for split in ("k1", "k2")] == [[q], []]
    assert evaluate.score([q], ["x"], [None])["by_sentence"]["1"]["count"] == 1


@pytest.mark.parametrize("last, held", [(10, True), (11, False)])
def test_a_window_stops_before_its_stop(encoder, last, held):
    """16 tokens less "[CLS] who ? [SEP]" and "[SEP]" leave tokens 0 to 10 for the first window."""
    encoder = replace(encoder, max_length=16)
    short = example(encoder, "rome " * 30, "rome")
    long = short._replace(answer=(0, last))
    assert len(data.TrainingSet(encoder, [short, long]).examples) == 1 + held
    labels = encoder.batch(encoder.windows(long)[:1]).labels
    assert labels.tolist() == [[4, 14] if held else [0, 0]]


def test_a_long_question_keeps_its_beginning(encoder):
    b = encoder.batch(encoder.windows(example(encoder, "Rome", "Rome", "who " * 64 + "built")))
    assert words(encoder, b.ids[0]) == "[CLS] " + "who " * 64 + "[SEP] rome [SEP]"


def test_small_windows_overlap_by_half(encoder):
    encoder = replace(encoder, max_length=16)  # room for 11 tokens
    windows = encoder.windows(example(encoder, "rome " * 20, "rome"))
    assert [(w.start, w.stop) for w in windows] == [(0, 11), (5, 16), (10, 20)]


def test_the_prior_counts_sentences_from_the_passages_start_not_the_windows(encoder):
    e = example(encoder, "Alice built. Bruno built.", "Alice")
    b = encoder.batch([data.Window(e, 2, 5)], data.sentence_prior([e]))
    assert b.prior[0, 0][b.context[0]].tolist() == [1, 0, 0]


def test_prior(encoder):
    context = "Alice built. Bruno built. Clara built."
    examples = [example(encoder, context, a) for a in ("Alice", "Alice", "built. Bruno", "Bruno")]
    prior = data.sentence_prior(examples)
    longer = example(encoder, context + " David", "Alice")
    start, end = encoder.batch(encoder.windows(longer), prior).prior[0].tolist()
    assert start == [0] * 4 + [0.75] * 3 + [0.25] * 3 + [0] * 5
    assert end == [0] * 4 + [0.5] * 6 + [0] * 5


@pytest.mark.parametrize("answer, blocks", [("Bruno", "0 1 2 3"), ("Rome. Clara", "0 12 3")])
def test_move_is_uniform_and_keeps_the_others_in_order(encoder, answer, blocks):
    torch.manual_seed(0)
    sentences = ["alice .", "bruno built rome .", "clara built .", "david built the tower ."]
    e = example(encoder, "Alice. Bruno built Rome. Clara built. David built the tower.", answer)
    others = [" ".join(sentences[int(i)] for i in block) for block in blocks.split()]
    moved = others.pop(1)
    orders = [" ".join([*others[:i], moved, *others[i:]]) for i in range(len(others) + 1)]
    b = encoder.batch([data.move(w) for w in encoder.windows(e) * 1200])
    seen = Counter(
        words(encoder, ids[context]) for ids, context in zip(b.ids, b.context, strict=True)
    )
    assert seen == pytest.approx({order: 1200 / len(orders) for order in orders}, rel=0.15)
    labelled = {words(encoder, ids[a : z + 1]) for ids, (a, z) in zip(b.ids, b.labels, strict=True)}
    assert labelled == {answer.lower().replace(".", " .")}


def test_move_labels_only_windows_that_show_the_answer(encoder):
    torch.manual_seed(0)
    encoder = replace(encoder, max_length=20)
    e = example(encoder, "Alice Rome. " + "Bruno built the tower. " * 9, "Alice Rome")
    b = encoder.batch([data.move(w) for w in encoder.windows(e) * 30])
    for ids, (a, z) in zip(b.ids, b.labels, strict=True):
        shown = "alice rome" in words(encoder, ids)
        assert words(encoder, ids[a : z + 1]) == ("alice rome" if shown else "[CLS]")


def lineups(encoder, texts, draws, rivals=3, **options):
    """What the first of these (context, answer) pairs becomes: its context and label, counted."""
    examples = [example(encoder, *text)._replace(id=i) for i, text in enumerate(texts)]
    training = data.TrainingSet(encoder, examples)
    training.rivals = rivals
    torch.manual_seed(0)
    b = training.batch(
        [data.lineup(training.windows[0], training, **options) for _ in range(draws)]
    )
    return Counter(
        (words(encoder, ids[context]), words(encoder, ids[a : z + 1]))
        for ids, context, (a, z) in zip(b.ids, b.context, b.labels, strict=True)
    )


def test_a_lineup_borrows_nearby_answer_sentences_as_often_as_the_prior_says(encoder):
    own = "Alice. Bruno built Rome. Clara."
    texts = [
        (own, "Rome"),
        (own, "Bruno"),  # the same sentence is no rival
        ("Grace. David built Rome.", "David"),  # nor one that has the answer
        ("Elena built Oslo. Felix.", "Oslo"),
        ("Elena built Oslo. Felix.", "Elena"),  # a sentence counts once
        ("Felix. Henry. Grace built Paris.", "Paris"),
        ("The tower.", "tower"),  # too far away
    ]
    # Three of the seven answers are in sentence 2, as this one is.
    assert lineups(encoder, texts, 1400, near=5) == pytest.approx(
        {
            ("alice . bruno built rome . clara .", "rome"): 800,
            ("bruno built rome . elena built oslo . grace built paris .", "rome"): 400,
            ("bruno built rome . grace built paris . elena built oslo .", "rome"): 200,
        },
        rel=0.12,
    )
    assert {text.count(".") for text, _ in lineups(encoder, texts, 50, rivals=1)} == {2, 3}


@pytest.mark.parametrize("others", [[], [("The tower " * 300 + "built.", "built")]])
def test_with_no_rival_that_fits_the_paragraph_stays(encoder, others):
    seen = lineups(encoder, [("Alice. Bruno built Rome.", "Rome"), *others], 20)
    assert seen == {("alice . bruno built rome .", "rome"): 20}


@pytest.mark.parametrize("rivals", [0, 3])
def test_a_sentence_longer_than_a_window_stays_in_its_windows(encoder, rivals):
    encoder = replace(encoder, max_length=20)
    texts = [("Alice " + "built the tower " * 9 + ". Bruno.", "Alice"), ("Clara.", "Clara")]
    ((context, label),) = lineups(encoder, texts, 5, rivals)
    assert label == "alice" and len(context.split()) < 20


def test_a_lineup_keeps_an_answer_of_several_sentences_whole(encoder):
    texts = [("Alice. Bruno built Rome. Clara built. David.", "Rome. Clara"), ("Oslo.", "Oslo")]
    assert ("bruno built rome . clara built . oslo .", "rome . clara") in lineups(
        encoder, texts, 20
    )


def test_a_lineup_takes_the_rivals_that_fit(encoder):
    """Room for 11 tokens: its own sentence has 4, the long rival 9, and each short one 3."""
    texts = [("Bruno built Rome. Clara.", "Rome"), ("The tower " * 4 + ".", "tower")]
    texts += [(f"{name} built.", name) for name in ("Alice", "David", "Elena")]
    seen = lineups(replace(encoder, max_length=16), texts, 50)
    assert {(text.count("."), "tower" in text) for text, _ in seen} == {(3, False)}


def test_rivals_come_from_before_and_after(encoder):
    names = "Alice Bruno Clara David Elena".split()
    examples = [example(encoder, f"{name}.", name)._replace(id=name) for name in names]
    training = data.TrainingSet(encoder, examples)
    window = data.lineup(training.windows[2], training, near=1)
    assert set(words(encoder, window.example.passage.ids).split()) == {
        "bruno",
        "clara",
        "david",
        ".",
    }


@pytest.mark.parametrize("name", ["glued-sentences", "short-forms", "inside-a-word"])
def test_each_answer_is_in_its_right_sentence(name):
    questions = read_questions(INPUTS / f"{name}.jsonl")[0]
    right = [str(row["right_sentence"]) for row in read_values(INPUTS / f"{name}.jsonl", "")]
    assert data.buckets(questions, [q.spans[0][0] for q in questions]) == right


def test_sentences_of_any_text_start_in_order_and_within_it():
    rng = random.Random(0)
    pieces = [*"Aa.!(): \n\r#-1。कि", "It ", "[1]", "</P>", "им"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 20)))
        starts = data.sentence_starts(text)
        assert starts[0] == 0 and all(a < b for a, b in pairwise([*starts, len(text)]))
