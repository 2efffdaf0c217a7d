"""The tutorial and the recipes: their code runs, and gives what the pages say."""

import doctest
import random
import re
import sys
import types
from collections import Counter

import pytest
import torch
from conftest import INPUTS, ROOT, trainer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import RobertaConfig, RobertaModel, RobertaTokenizer

import data
import pghc
from plumbing.questions import read_questions
from plumbing.reading import read_values

TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
RECIPES = (ROOT / "docs/recipes.md").read_text("utf-8")
DECIMAL = r"-?\d+\.\d+"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


class LastDigit(doctest.OutputChecker):
    """Another processor may round a number the other way."""

    def check_output(self, want, got, flags):
        pairs = zip(re.findall(DECIMAL, want), re.findall(DECIMAL, got), strict=True)
        return re.sub(DECIMAL, "#", want) == re.sub(DECIMAL, "#", got) and all(
            abs(float(a) - float(b)) < 1.5 * 10 ** -len(a.split(".")[1]) for a, b in pairs
        )


def test_the_tutorial_prints_what_it_shows():
    page = TUTORIAL
    if not torch.backends.mkl.is_available():  # then dropout draws other masks
        page = page.split("## 6.")[0]
    lesson = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "pycon")), {}, "", "", 0)
    failed, tried = doctest.DocTestRunner(LastDigit(), verbose=False).run(lesson)
    assert not failed and tried > 30


def test_the_tutorial_speaks_only_of_numbers_that_it_has_printed():
    for section in TUTORIAL.split("## Exercises")[0].split("\n## ")[1:]:
        printed = re.findall(DECIMAL, "".join(blocks(section, "pycon")))
        assert set(re.findall(DECIMAL, section)) <= set(printed)


def test_each_exercise_changes_a_line_that_is_there():
    exercises = re.findall(r"In `(\w+\.py)`.*?```diff\n-(.*?)\n", TUTORIAL, re.DOTALL)
    assert len(exercises) == 5
    for file, line in exercises:
        assert (ROOT / file).read_text("utf-8").splitlines().count(line) == 1


@pytest.fixture
def recipe():
    module = types.ModuleType("recipe")
    exec(blocks(RECIPES, "python")[0], vars(module))
    return module


@pytest.fixture
def rows():
    return read_values(INPUTS / "flat.jsonl", "")


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roberta")
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    RobertaTokenizer({t: i for i, t in enumerate(tokens)}, []).save_pretrained(folder)
    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
    config = RobertaConfig(
        vocab_size=len(tokens), max_position_embeddings=514, type_vocab_size=1, **sizes
    )
    RobertaModel(config).save_pretrained(folder)
    return str(folder)


def test_the_recipe_has_the_loss_of_pghc(recipe, still_model, made_up, encoder, monkeypatch):
    examples = encoder.examples(read_questions(made_up)[0][:7])
    training = data.TrainingSet(encoder, examples)
    batch = training.batch(training.windows)
    ours, theirs = trainer(still_model), recipe.Reader(still_model)
    with torch.no_grad():
        theirs.head.weight *= 10  # so that the KL is large enough to matter
    ours.model.reader.hc.gate, ours.model.reader.qa_outputs = theirs.gate, theirs.head
    ours.model.mix.trust = theirs.trust

    # One step of the recipe's own loop, with the rows in order and the weights left as they are
    seen, loss = {}, theirs.loss
    theirs.encoder.embeddings.position_embeddings.register_forward_hook(
        lambda module, ids, e_pos: seen.update(e_pos=e_pos[batch.mask.repeat(2, 1)])
    )
    theirs.loss = lambda rows, prior: seen.setdefault("loss", loss(rows, prior))
    monkeypatch.setattr(random, "sample", lambda rows, _: rows)
    recipe.train(theirs, read_values(made_up, "")[:7], epochs=1, lr=0.0)

    monkeypatch.setattr(pghc, "position_views", lambda *_: seen["e_pos"])
    total, kl, _ = ours.losses(batch)
    assert seen["loss"].item() == pytest.approx(total.mean().item(), rel=1e-4)
    assert kl.mean() > 0.01 * total.mean()


@pytest.mark.parametrize("kind, first_id", [("model", 0), ("roberta", 2)])
def test_the_recipe_blurs_each_view_in_training_only(recipe, rows, request, kind, first_id):
    torch.manual_seed(0)
    reader, seen = recipe.Reader(request.getfixturevalue(kind)), []
    table = reader.encoder.embeddings.position_embeddings
    table.register_forward_hook(lambda module, ids, e_pos: seen.append(e_pos))
    batch = reader.encode(rows[:1])[0]
    reader.train()(batch, views=2)
    reader.eval()(batch)
    (one, two), (clean,) = seen
    assert torch.equal(clean, table.weight[first_id : first_id + len(clean)])
    assert torch.allclose(one[one != 0], clean[one != 0] / 0.8)
    assert ((one == 0) & (two != 0)).float().mean().item() == pytest.approx(0.2 * 0.8, abs=0.03)


@pytest.mark.parametrize("kind", ["model", "roberta"])
def test_the_recipe_trains_saves_and_answers(recipe, rows, request, kind, tmp_path, monkeypatch):
    name = request.getfixturevalue(kind)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recipe.py", name, str(INPUTS / "flat.jsonl")])
    monkeypatch.setitem(sys.modules, "recipe", recipe)
    script, use = blocks(RECIPES, "python")[:2]
    torch.manual_seed(0)
    random.seed(0)
    # A random model needs more than the rate and the epochs that suit a pretrained one.
    exec(
        script.replace("epochs=2, lr=3e-5, size=12", "epochs=40, lr=1e-2, size=3"),
        {"__name__": "__main__"},
    )
    with pytest.raises(AssertionError, match="would be replaced"):
        exec(script, {"__name__": "__main__"})
    exec(use.replace('"FacebookAI/roberta-base"', repr(name)), names := {})
    truths = {row["answers"]["text"][0] for row in rows}
    assert {names["answer"](row["question"], row["context"]) for row in rows} <= truths


def test_the_recipe_labels_the_window_that_holds_the_answer(recipe, model, monkeypatch):
    context = "the tower. " * 200 + "alice built rome."
    answers = {"text": [" alice "], "answer_start": [context.index(" alice")]}
    row, seen = {"context": context, "question": "who?", "answers": answers}, []
    monkeypatch.setattr(recipe.F, "cross_entropy", lambda _, labels: seen.append(labels) or 0)
    reader = recipe.Reader(model)
    reader.loss([row], recipe.prior_of([row]))
    ids, labels = reader.encode([row])[0]["input_ids"], seen[0][:2]
    assert reader.tokenizer.batch_decode(ids.gather(1, labels)) == ["[CLS] [CLS]", "alice alice"]


def row_of(context, answer, at=None, question="who?"):
    starts = [context.index(answer) if at is None else at] if answer else []
    answers = {"text": [answer] if answer else [], "answer_start": starts}
    return {"context": context, "question": question, "answers": answers}


def test_the_recipe_learns_to_abstain_inside_hugging_faces_trainer(
    recipe, model, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "recipe", recipe)
    monkeypatch.chdir(tmp_path)
    rows = [row_of("Alice built. Bruno has.", "Bruno", at=2), row_of("Rome. Oslo.", None)]
    assert recipe.prior_of(rows)[1].tolist() == [1, 1]
    exec(blocks(RECIPES, "python")[2], names := {})
    options = dict(max_steps=40, learning_rate=1e-2, use_cpu=True, disable_tqdm=True)
    recipe.save_model(
        names["train_with_trainer"](model, rows, "out", **options), "reader.safetensors"
    )
    exec(blocks(RECIPES, "python")[1].replace('"FacebookAI/roberta-base"', repr(model)), names)
    assert [names["answer"]("who?", row["context"], True) for row in rows] == ["Bruno", ""]


@pytest.fixture
def mended():
    exec(blocks(RECIPES, "python")[3], names := {})
    random.seed(0)
    return names["mended"]


def test_with_no_rivals_the_text_remedy_is_move(mended):
    moved = mended([row_of("One. Ada ran! Two?", "ran")] * 900, rivals=0)
    seen = Counter((row["context"], *row["answers"]["answer_start"]) for row in moved)
    orders = [("Ada ran! One. Two? ", 4), ("One. Ada ran! Two? ", 9), ("One. Two? Ada ran! ", 14)]
    assert seen == pytest.approx(dict.fromkeys(orders, 300), rel=0.2)


def test_the_text_remedy_lines_up_both_kinds_of_question_alike(mended):
    """Three answers in four are in sentence 1, so 9/16 + 1/16 of the rows get a line-up."""
    texts = [f"A{i}x ran. B{i}x sat." for i in range(1600)]
    rows = [row_of(t, i % 2 and t.split()[2 * (i % 8 == 1)], None) for i, t in enumerate(texts)]
    lined_up = Counter(
        bool(r["answers"]["text"]) for r in mended(rows) if r["context"].count(".") == 4
    )
    assert lined_up == pytest.approx({True: 500, False: 500}, abs=40)


def test_the_text_remedy_points_at_its_answer_even_from_a_wrong_offset(mended):
    rows = []
    for _ in range(2000):
        context = "".join(random.choices(["Ab", "c", ". ", " ", "?\n", "."], k=12))
        start, stop = sorted(random.sample(range(len(context) + 1), 2))
        rows.append(row_of(context, context[start:stop], start + random.choice([0, -2, 1])))
    for old, new in zip(rows, mended(rows), strict=True):
        text = old["answers"]["text"][0].strip()
        assert new["answers"]["text"] == [text] * bool(text)
        assert new["context"].startswith(text, *new["answers"]["answer_start"])
