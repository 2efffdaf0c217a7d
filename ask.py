"""Ask a trained model about your own text, and see which sentences it looks at.

    python ask.py runs/my-run "Who built it?" "The mill is old. Ada Voss built it."
    python ask.py runs/my-run "Who built it?" --file mill.txt

A biased model keeps its probability on the first sentence, whatever is asked.
"""

from dataclasses import MISSING, dataclass
from itertools import pairwise
from pathlib import Path

import evaluate
from data import Question
from plumbing import command, devices, models
from plumbing.command import flag
from plumbing.notes import Notes, printable
from plumbing.reading import decode, field
from sentences import is_unmarked, sentence_starts


@dataclass
class Settings:
    run: str = flag(MISSING, "a run folder, or any extractive reader's folder or hub name")
    question: str = flag(MISSING, "what to ask")
    text: str | None = flag(MISSING, "the text that holds the answer", nargs="?")
    file: str | None = flag(None, "instead of the text: a file that has it")
    device: str | None = flag(None, command.DEVICE_HELP)


def main(s: Settings) -> None:
    if (s.text is None) == (s.file is None):
        raise ValueError("give either the text or --file")
    try:
        text = decode(Path(s.file).read_bytes()) if s.file else s.text
    except UnicodeDecodeError:
        raise ValueError(f"{s.file} is not UTF-8 or UTF-16 text") from None
    given = {"question": s.question, "text": text}
    question, text = (field(given, key, "the command", str) for key in given)
    if not text.strip():
        raise ValueError("the text is empty")
    device, precision = devices.prepare(s.device, "fp32")
    reader, encoder = models.load_trained(s.run, device)
    asked = [Question("the question", question, text, [], [])]
    (answer,) = evaluate.predict(reader, encoder, asked, precision)
    Notes("ask").add_all(encoder.too_long([answer.example]))
    print(printable(answer.text))
    if is_unmarked(text):
        print(
            "\nThis text has no sentence marks, so there is no telling which sentence that is in."
        )
        return
    print("\nwhere the answer starts:")
    bounds = answer.example.passage.bounds
    sentences = pairwise([*sentence_starts(text), len(text)])
    for n, (start, stop) in enumerate(sentences):
        p = float(answer.log_p[0, bounds[n] : bounds[n + 1]].exp().sum())
        shown = printable(text[start:stop].strip())
        shown = shown if len(shown) <= 64 else shown[:61] + "..."
        print(f"{n + 1:>3} {p:>6.1%} {'#' * round(20 * p):<20} {shown}")


if __name__ == "__main__":
    command.run(main, Settings, __doc__)
