"""Where sentences begin, in any script that marks their ends.

    [text] -> tokens -> encoder -> span scores -> loss -> answer

What this file teaches: the bias is measured in sentences, so every table rests on where they are
cut. Unicode says which characters can end one. The rest is about the full stop, which also follows
initials, short forms and some numbers. The file needs nothing else of this project.

    sentence_starts("Dr. Voss built it. It creaks.")   ->   [0, 19]
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable

from tokenizers import Regex, normalizers

PUNCTUATION = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "P")


def characters(unicode_property: str) -> str:
    """Python's `re` knows no Unicode properties, but the engine inside tokenizers does."""
    others = Regex(rf"\P{{{unicode_property}}}")
    return normalizers.Replace(others, "").normalize_str(PUNCTUATION)


MARKS = re.escape(characters("Sentence_Terminal"))  # . ! ? and 。 । ። ؟ and some 150 more
CLOSERS = re.escape(characters("Close_Punctuation") + characters("Final_Punctuation"))
QUOTES = re.escape(characters("Quotation_Mark"))

# Marks, then what they leave to close: quotes, brackets, [12] footnotes. Before a space any quote
# closes, as German's “ does. With no space, as in Chinese, a quote may as well open the next one.
STOP = re.compile(
    # The first class is only for speed: `re` can skip to it, but not to a long list like MARKS.
    rf"(?P<marks>[.!?\u0500-\U0010ffff](?<=[{MARKS}])[{MARKS}]*)"
    rf"(?:(?:[{CLOSERS}{QUOTES}]|\s»)*(?:\[\d+\])*(?P<space>\s+|$)|[{CLOSERS}]*)"
)
SHORT_FORM = (
    r"(?<![\w°'’])(Mrs?|Ms|Dr|Prof|St|Mt|Ft|Jr|Sr|Gen|Col|Lt|Capt|Rev|Gov|Sen|Rep|Inc|Co|Corp|Ltd|Bros|No|Nr"
    r"|Op|Vol|Ph\.D|vs?|ca?|cf|al|pp?|approx|lit|bzw|Chr|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)$"
)
# Words that open sentences and are nobody's surname: they tell "vitamin C. It" from "C. Darwin".
OPENER = re.compile(
    r"(There|It|Its|He|His|She|Her|They|Their|We|In|On|At|As|By|For|After|During|When|While|If|But"
    r"|However|Although|Some|Many|Most|These|Those)\b(?![.-])"
)
# These count only where the letter labels a common noun. So "Saturn I. The" stays in one piece, as
# it does in the buckets of the published experiments.
ARTICLE = re.compile(r"(The|This|That|An?)\b(?![.-])")
# German writes "19th century" as "19. Jahrhundert", with the capital that other languages lack.
BEFORE_ORDINAL = re.compile(
    r"(?i:\b(de[rmns]|die|das|im|am|vo[mn]|zu[mr]|beim|ins|bis|und|(sein|ihr)e\w?)) \d{1,3}$"
)
AFTER_ORDINAL = re.compile(r"(Jahr|Januar|Februar|März|Mai|Ju[nl]i|Oktober|Dezember)(\b|h|t)")


def is_small(letter: str) -> bool:
    """Would it be written differently at the start of a sentence? Not so in Georgian or Arabic."""
    return letter != letter.title()


def is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) == "W"


def belongs_to_word(before: str, after: str, cased: bool) -> bool:
    """Is a full stop between these two texts part of an initial, a short form or an ordinal?"""
    if before[-7:].isalpha() and len(before) >= 7 and before[-7:].islower():
        return False  # an ordinary word, and by far the most common case
    if re.search(SHORT_FORM, before, 0 if cased else re.IGNORECASE):
        return True
    if BEFORE_ORDINAL.search(before) or (before[-1:].isdigit() and AFTER_ORDINAL.match(after)):
        return True
    letters = re.search(r"(?<![\w°'’])([^\W\d]\.)*[^\W\d]$", before)  # "J", "U.S", "e.g"
    if not letters or OPENER.match(after) or is_wide(before[-1]):
        return False
    if ARTICLE.match(after) and re.search(r"\b[a-z]{4,} [A-Z]$", before):
        return False
    lone_small = cased and len(letters[0]) == 1 and is_small(letters[0])
    return not lone_small or after[1:2] == "."  # "plan b. Then" ends; "z. B." does not


def sentence_starts(text: str) -> list[int]:
    """The character at which each sentence begins."""
    stops = [stop for stop in STOP.finditer(text) if stop.end() < len(text)]
    # A small letter after a stop is a clue only in text that starts its sentences with capitals.
    cased = not is_small(text.lstrip()[:1]) or any(
        stop["space"] and text[stop.end()].isupper() for stop in stops
    )
    starts = [0]
    for stop in stops:
        start, marks = stop.end(), stop["marks"]
        before = text[max(stop.start() - 16, starts[-1]) : stop.start()]
        after = text[start : start + 16]
        if not stop["space"]:
            if marks.isascii() and not (before and is_wide(before[-1]) and is_wide(after[0])):
                continue  # inside "3.5" or "example.org"
            if before[-1:].isdigit() and after[0].isdigit():
                continue
            if after[0] == '"' and text.count('"', starts[-1], start) % 2:
                start += 1  # a straight quote closes if one is open
        if start == len(text) or after[0] in ".,;，、；":
            continue
        if marks.isascii() and cased and is_small(after[0]):
            continue
        numbers_a_list = re.fullmatch(r"\s*\d{1,2}", before)
        if marks == "." and (numbers_a_list or belongs_to_word(before, after, cased)):
            continue
        starts.append(start)
    return starts


def is_unmarked(text: str) -> bool:
    """Does this text do without sentence marks, as Thai and transcribed speech do?

    Then there is no telling which sentence an answer is in. A short line with no stop at its end
    is simply one sentence.
    """
    if text.endswith(".") and text[-2:].isascii():
        return False
    for stop in STOP.finditer(text):
        rest = text[stop.end() : stop.end() + 1]
        if rest in "[:" or not stop["marks"].isascii():  # the end, or a note: "[citation needed]"
            return False
    few_spaces = len(text) > 12 * len(text.split())  # Thai's few full stops end short forms
    return few_spaces or (len(text) > 400 and len(sentence_starts(text)) == 1)


def marked_sentences(texts: Iterable[str]) -> dict[str, list[int]]:
    """The sentence starts of each distinct text, leaving out those that mark no sentences."""
    return {text: sentence_starts(text) for text in set(texts) if not is_unmarked(text)}


def sentence_at(starts: list[int], character: int) -> int:
    """The sentence that holds this character, counted from 0: the last to have begun by then."""
    return bisect_right(starts, character) - 1
