"""Back-translation through transformers, into a file that can be continued."""

import json
import os
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data import Question
from plumbing.devices import pick_device
from plumbing.hub import locate
from plumbing.pairs import same
from plumbing.questions import read_questions
from plumbing.writing import lock

FLAN = "google/flan-t5-base"
OPUS = "Helsinki-NLP/opus-mt-{source}-{target}"
# An OPUS model with several target languages or scripts must be told which, by a leading tag.
TAGS = {"zh": ">>cmn_Hans<<", "vi": ">>vie<<"}
# T5 is told in words. For other languages, give the name itself as the pivot.
LANGUAGES = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian", "nl": "Dutch"}


def load_translators(s: Any) -> list[Callable[[list[str]], list[str]]]:
    """One function for each leg of the journey."""
    for pivot in s.pivots:
        # Asked for a language that it does not know, it writes nonsense, and no error.
        if s.translator == FLAN and pivot not in LANGUAGES and len(pivot) <= 3:
            known = ", ".join(code for code in LANGUAGES if code != "en")
            raise ValueError(f"{FLAN} takes {known}, not {pivot}: add --translator '{OPUS}'")
    try:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
    except ImportError:
        raise ValueError('translating needs an extra: pip install ".[translate]"') from None
    device, loaded = pick_device(s.device), {}

    def leg(source: str, target: str) -> Callable[[list[str]], list[str]]:
        name = s.translator.replace("{source}", source).replace("{target}", target)
        if name not in loaded:
            # Only Helsinki-NLP's own models, some of which have no safetensors, may come as .bin;
            # transformers reads tensors, and nothing else, out of those.
            official = name.startswith("Helsinki-NLP/") and not Path(name).exists()
            try:
                folder, safe = locate(name, pickle=official), None if official else True
                model = AutoModelForSeq2SeqLM.from_pretrained(folder, use_safetensors=safe)
                loaded[name] = AutoTokenizer.from_pretrained(folder), model.to(device).eval()
            except (OSError, ValueError, ImportError) as error:
                reason = str(error).strip().splitlines()[0]
                raise ValueError(f"cannot load the --translator: {reason}") from None
        tokenizer, model = loaded[name]
        if model.config.model_type != "marian":
            names = [LANGUAGES.get(code, code) for code in (source, target)]
            prefix = f"translate {names[0]} to {names[1]}: "
        elif tags := [t for t in tokenizer.get_vocab() if t.startswith(">>") and t.endswith("<<")]:
            if (tag := TAGS.get(target, f">>{target}<<")) not in tags:
                raise ValueError(f"{name} needs one of {' '.join(tags)}: add it to TAGS")
            prefix = tag + " "
        else:
            prefix = ""

        def translate(texts: list[str]) -> list[str]:
            inputs = tokenizer([prefix + t for t in texts], padding=True, return_tensors="pt")
            limit = 3 * inputs["input_ids"].shape[1] + 8
            # One question caught in a loop would keep its whole batch going to the limit.
            options = {"max_length": limit, "do_sample": False, "no_repeat_ngram_size": 4}
            output = model.generate(**inputs.to(device), **options)
            return tokenizer.batch_decode(output, skip_special_tokens=True)

        return translate

    return [leg(source, target) for source, target in pairwise(["en", *s.pivots, "en"])]


def finished_rows(out: Path, questions: list[Question], route: str) -> dict[str, tuple[str, str]]:
    """What an earlier call wrote. The file is touched only once it is known to be that call's."""
    raw = out.read_bytes() if out.exists() else b""
    *lines, tail = raw.split(b"\n")
    try:
        rows = [json.loads(line) for line in lines]
        texts = {q.id: q.text for q in questions}
        ours = all(row["route"] == route and texts[row["id"]] == row["question"] for row in rows)
    except (ValueError, KeyError, TypeError):
        ours = False
    # A kill can leave part of a line, which starts as the next question's line would.
    start = json.dumps({"route": route})[:-1].encode()
    if not ours or not start.startswith(tail[: len(start)]):
        raise ValueError(f"{out} was not made from these questions by {route}: use another --out")
    if tail:
        os.truncate(out, len(raw) - len(tail))
    return {row["id"]: (row["question"], row["paraphrase"]) for row in rows}


def back_translate(s: Any) -> None:
    out = Path(s.out).resolve()  # two names for one file must meet at one lock
    with lock(out.with_name(f".{out.name}.pghc-lock"), f"another process is writing {s.out}"):
        translate_the_rest(s, Path(s.out))


def translate_the_rest(s: Any, out: Path) -> None:
    questions = read_questions(s.questions)[0]
    route = f"{'>'.join(['en', *s.pivots, 'en'])} with {s.translator}"
    done = finished_rows(out, questions, route)
    todo = sorted((q for q in questions if q.id not in done), key=lambda q: len(q.text))
    legs = load_translators(s) if todo else []
    with out.open("ab") as file, tqdm(total=len(questions), initial=len(done)) as bar:
        for i in range(0, len(todo), s.batch_size):
            chunk = todo[i : i + s.batch_size]
            texts = [q.text for q in chunk]
            for translate in legs:
                texts = translate(texts)
            for q, text in zip(chunk, texts, strict=True):
                row = {"route": route, "id": q.id, "question": q.text, "paraphrase": text}
                file.write(json.dumps(row).encode() + b"\n")
                done[q.id] = q.text, text
            file.flush()
            bar.update(len(chunk))
    unchanged = sum(same(*texts) for texts in done.values())
    print(f"{out}: {len(done)} paraphrases, {unchanged / len(done):.1%} left unchanged")
