"""The whole story in two minutes on a CPU, with made-up paragraphs and a 2-layer BERT (18 MB).

Each paragraph has four sentences of three facts. Training asks only about the first sentence;
the test asks about all four. Everything runs through train.py, as a real experiment does.
"""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import train
from data import Question
from plumbing import command
from plumbing.command import flag
from plumbing.folders import method_name
from plumbing.notes import to_paste
from plumbing.questions import read_questions
from plumbing.reading import read_json

MODEL = "google/bert_uncased_L-2_H-128_A-2"
PEOPLE = "Alice Bruno Clara David Elena Felix Grace Henry".split()
VERBS = ["has", "once had", "wants to buy", "is looking out for"]  # so that places vary
COLORS = "red blue green black white yellow pink brown gray purple golden silver".split()
THINGS = "car hat door boat cup chair coat lamp book ball bag table".split()
METHODS = ["none", "lm", "lm+pg+hc", "move"]
EXPLANATION = """\
A model that reads picks sentence 1 for 25% of these questions.

lm, the learned mixin, hands "look in sentence 1" to a prior, so the model has less
to gain by learning it. PGHC is meant to add to that. With twelve layers on SQuAD it
does, but in a model this small it tends to do harm: see docs/tutorial.md.
move puts the answer's sentence in a random place, so there is no shortcut to learn.
"""


@dataclass
class Settings:
    seed: int = flag(0, "decides the paragraphs and the training", command.SEED)
    steps: int = flag(350, "training steps for each method", command.COUNT)
    only: str | None = flag(None, "train just this method, as an exercise needs", choices=METHODS)
    out: str = flag("runs/demo", "where to keep the questions and the models, in a new folder")

    def __post_init__(self) -> None:
        command.check(self)


def make_up(rng: random.Random, id: int, sentence: int) -> dict:
    """One question, about one fact in the given sentence of a new paragraph.

    A sentence has three facts of one kind, so the question matters even inside it. With one
    fact each, "take the color in sentence 1" would fit the training set, and a remedy that
    only changes the loss would have no reading to bring out.
    """
    colors, things = rng.sample(COLORS, 12), rng.sample(THINGS, 12)
    facts = [f"a {color} {thing}" for color, thing in zip(colors, things, strict=True)]
    context = " ".join(
        "{} {} {}, {} and {}.".format(person, rng.choice(VERBS), *facts[3 * i : 3 * i + 3])
        for i, person in enumerate(rng.sample(PEOPLE, 4))
    )
    asked = 3 * sentence + rng.randrange(3)
    question, answer = f"What color is the {things[asked]}?", colors[asked]
    answers = {"text": [answer], "answer_start": [context.index(answer)]}
    return {"id": id, "context": context, "question": question, "answers": answers}


def experiment(s: Settings, folder: Path) -> dict[str, Path]:
    """Write the questions into `folder`, and train a model for each method. Returns their runs."""
    rng = random.Random(s.seed)
    rows = {
        "train": [make_up(rng, i, sentence=0) for i in range(12 * s.steps)],
        "dev": [make_up(rng, i, sentence=i % 4) for i in range(400)],
    }
    for name in rows:
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows[name])), "utf-8")
    runs = {}
    for method in [s.only] if s.only else METHODS:
        run = folder / method.replace("+", "-")
        debias, *parts = method.split("+")
        settings = train.Settings(
            split="k1",
            debias=debias,
            pg="pg" in parts,
            hc="hc" in parts,
            model=MODEL,
            train=str(folder / "train.jsonl"),
            dev=str(folder / "dev.jsonl"),
            lr=5e-4,
            warmup=0.1,
            max_steps=s.steps,
            seed=s.seed,
            out=str(run),
            fp32=True,  # as the tutorial's figures were made
        )
        train.train(settings)
        runs[method_name(method)] = run
    return runs


def table(runs: dict[str, Path]) -> str:
    """A column for each method, and a row for each sentence."""
    results = [read_json(run / "metrics.json") for run in runs.values()]
    lines = [f"{'answer in sentence':<20}" + "".join(f"{name:>11}" for name in runs)]
    for k in "1", "2", "3", "4", "all":
        cells = [(m if k == "all" else m["by_sentence"][k])["f1"] for m in results]
        lines.append(f"{k:<20}" + "".join(f"{f1:>11.1f}" for f1 in cells))
    shares = [m["by_sentence"]["1"]["predicted_share"] for m in results]
    lines.append(f"{'picked sentence 1':<20}" + "".join(f"{share:>10.0f}%" for share in shares))
    return "\n".join(lines)


def telling_question(questions: list[Question], said: dict[str, dict[str, str]]) -> Question:
    """One that the plain model gets wrong in the first sentence, and most remedies get right."""

    def how_telling(q: Question) -> tuple[bool, int]:
        right = [name for name in said if said[name][q.id] in q.answers]
        first_sentence = q.context[: q.context.index(".")]
        fooled = "none" not in right and said["none"][q.id] in first_sentence
        return fooled, len(right)

    return max(questions, key=how_telling)


def main(s: Settings) -> None:
    print("The paragraphs are made up. Training asks only about their first sentence.", flush=True)
    # A new folder each time: nothing is replaced, and a change to the source always shows.
    Path(s.out).mkdir(parents=True, exist_ok=True)
    folder = Path(s.out, Path(tempfile.mkdtemp(prefix=f"seed{s.seed}-", dir=s.out)).name)
    runs = experiment(s, folder)
    print(f"\nF1 on questions about all four sentences\n\n{table(runs)}\n")
    if s.only:
        return
    print(EXPLANATION)

    said = {name: read_json(run / "predictions.json") for name, run in runs.items()}
    q = telling_question(read_questions(folder / "dev.jsonl")[0], said)
    print("One question, picked to show the difference:\n")
    print("  " + q.context.replace(". ", ".\n  "))
    print(f"\n  {q.text}")
    for name in runs:
        answer = said[name][q.id]
        print(f"  {name:<11}{answer} ({'right' if answer in q.answers else 'wrong'})")

    print("\nSee where the plain model looks, and prove that it leans on position:\n")
    print("  " + to_paste("ask", runs["none"], q.text, q.context))
    print("  " + to_paste("audit", "--dev", folder / "dev.jsonl", "--run", *runs.values()))


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
