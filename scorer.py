"""SQuAD's official marks for one answer: exact match (EM) and F1.

    text -> tokens -> encoder -> span scores -> loss -> [answer]

What this file teaches: an answer is marked by its words, not by its place, and a near miss earns
part of a mark. The file needs only Python, so it can be copied alone.
"""

import re
import string
import unicodedata
from collections import Counter
from functools import lru_cache

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def is_unspaced(character: str) -> bool:
    """Chinese and Japanese put no spaces between their words."""
    return unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))


@lru_cache  # several questions in a row share a context
def mostly_unspaced(text: str) -> bool:
    """A Chinese name in an English paragraph must not change how SQuAD is marked."""
    return not text.isascii() and sum(map(is_unspaced, text)) > len(text) / 5


def words(text: str, by_character: bool = False) -> list[str]:
    """Case, ASCII punctuation and articles do not count: "The Mill!" is ["mill"]."""
    text = text.lower().translate(NO_PUNCTUATION)
    if by_character:
        # With no spaces an answer would be one word, and nearly right would score 0. So, as in
        # the MLQA benchmark, each character is a word, and no punctuation counts.
        kept = (c for c in text if not unicodedata.category(c).startswith("P"))
        text = "".join(f" {c} " if is_unspaced(c) else c for c in kept)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def em_and_f1(prediction: str | None, truths: list[str], context: str = "") -> tuple[float, float]:
    """Exact match: are the words the same? F1: how far do they overlap?

    "Ada" against "Ada Voss" has EM 0 and F1 2/3. People differ on where an answer ends, so dev
    gives several, and each measure takes the one that suits it best.

    With no truths the question has no answer, and only the empty one is right, as in SQuAD 2.0.
    """
    if prediction is None:  # unanswered, which is wrong, not left out
        return 0.0, 0.0
    by_character = mostly_unspaced(context or "".join(truths[:1]))
    said = words(prediction, by_character)
    if not truths:
        return float(not said), float(not said)
    em = f1 = 0.0
    for text in truths:
        truth = words(text, by_character)
        em = max(em, float(said == truth))
        shared = (Counter(said) & Counter(truth)).total()  # a word said twice counts twice
        if shared:
            # The harmonic mean of precision, shared / said, and recall, shared / truth.
            f1 = max(f1, 2 * shared / (len(said) + len(truth)))
    return em, f1
