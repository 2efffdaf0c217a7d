"""Where sentences begin, in any script that marks their ends.

    [text] -> tokens -> encoder -> span scores -> loss -> answer

What this file teaches: the bias is measured in sentences, so every table rests on where they are
cut. Unicode says which characters can end one. The rest is about the full stop, which also follows
initials, short forms and some numbers; and about text that is set in lines, which may have no stops
at all. The file needs nothing else of this project.

    sentence_starts("Dr. Voss built it. It creaks.")   ->   [0, 19]
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from tokenizers import Regex, normalizers

PUNCTUATION = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "P")


def characters(unicode_property: str) -> str:
    """Python's `re` knows no Unicode properties, but the engine inside tokenizers does."""
    others = Regex(rf"\P{{{unicode_property}}}")
    return normalizers.Replace(others, "").normalize_str(PUNCTUATION)


MARKS = re.escape(characters("Sentence_Terminal"))  # . ! ? and 。 । ። ؟ and some 150 more
CLOSERS = re.escape(characters("Close_Punctuation") + characters("Final_Punctuation"))
QUOTES = re.escape(characters("Quotation_Mark"))

# What may trail a sentence: a </P>, or a footnote's mark, such as [12], [a] or [note 1], perhaps
# with its page. "[citation needed]" is left out, to agree with the published experiments' buckets.
TRAIL = r"(?:\[(?:[\w -]{0,16}\d|[a-z]{1,3})\](?::\d[\d–-]*)?|\s*</\w+>)*"
# Marks, then what they leave to close: quotes, brackets and that trail. Before a space any quote
# closes, as German's “ does. With no space, as in Chinese, a quote may as well open the next one.
STOP = re.compile(
    # The first class is only for speed: `re` can skip to it, but not to a long list like MARKS.
    rf"(?P<marks>[.!?\u0500-\U0010ffff](?<=[{MARKS}])[{MARKS}]*)"
    rf"(?:(?:[{CLOSERS}{QUOTES}]|\s»)*{TRAIL}(?P<space>\s+|$)|[{CLOSERS}]*)"
)
# How a heading, a list's item or a table's row begins; and how a turn in a chat does.
ITEM = re.compile(r"(#+|[-*+•–]|\d{1,2}[.)])\s|\|")
TURN = re.compile(r"(\[[^\]]{1,24}\] ?)?(<\w+>|\w[\w.]*( \w+){0,2}:) |\[?\d\d?:\d\d|\w{1,8}：")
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
    if is_tiny_word(before):
        return True
    if re.search(r"\b[a-z]{2}$", before) and re.match(r"[A-Z]\.-", after):
        return True  # French "av. J.-C."
    letters = re.search(r"(?<![\w°'’])([^\W\d]\.)*[^\W\d]$", before)  # "J", "U.S", "e.g"
    if not letters or OPENER.match(after) or is_wide(before[-1]):
        return False
    if unicodedata.category(before[: letters.start()][-1:] or " ")[0] == "M":
        return False  # no initial, but a word's last letter, after a vowel sign
    if ARTICLE.match(after) and re.search(r"\b[a-z]{4,} [A-Z]$", before):
        return False
    lone_small = cased and len(letters[0]) == 1 and is_small(letters[0])
    return not lone_small or after[1:2] == "."  # "plan b. Then" ends; "z. B." does not


def is_tiny_word(before: str) -> bool:
    """Two letters of another script than Latin: Telugu's "కి. మీ.", or Russian's "им. Ветрова".

    We know no short forms in those, and few of their sentences end on so short a word.
    """
    *earlier, word = re.split(r"[\s.(]+", before)
    if len(word) != 2 or not all(unicodedata.category(c)[0] in "LM" for c in word):
        return False
    if is_wide(word[0]) or "LATIN" in unicodedata.name(word[0], "") or word.isupper():
        return False
    # Where there are capitals, a unit that ends a sentence can be told: "in 1990 гг. He left".
    return not (is_small(word[0]) and earlier and earlier[-1].isdigit())


def is_glued(before: str, after: str) -> bool:
    """Was the space forgotten, as in "is loose.It boils"? Not so in "java.util.List"."""
    ends_word = re.search(r"(^|\s)(\w+['’-])?\w{2,}\)?$", before)
    opens = re.match(r"(I|A|[^\W\d]{2,})(['’]\w+)?[ ,]", after)
    if not ends_word or not opens or not after[0].isupper():
        return False
    return not before[-1].isupper() and not opens[1][1:].isupper()


def is_in_brackets(text: str, at: int) -> bool:
    """Does a bracket open shortly before this, and close shortly after? A stray one does not."""
    before, after = text[max(at - 60, 0) : at], text[at : at + 60]
    return before.rfind("(") > before.rfind(")") and ")" in after.partition("(")[0]


def starts_after_stops(text: str) -> list[int]:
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
            wide = before and is_wide(before[-1]) and is_wide(after[0])
            if marks.isascii() and not wide and not is_glued(before, after):
                continue  # inside "3.5" or "example.org"
            if before[-1:].isdigit() and after[0].isdigit():
                continue
            if after[0] == '"' and text.count('"', starts[-1], start) % 2:
                start += 1  # a straight quote closes if one is open
        if start == len(text) or after[0] in ".,;，、；":
            continue
        if marks.isascii() and cased and is_small(after[0]):
            continue
        if marks.isascii() and is_in_brackets(text, start):
            continue
        numbers_a_list = re.search(r"(^|\n)\s*\d{1,2}$", before)
        if marks == "." and (numbers_a_list or belongs_to_word(before, after, cased)):
            continue
        starts.append(start)
    return starts


def starts_of_lines(text: str) -> list[int]:
    """A heading, an item or a turn ends with its line. Prose that is merely wrapped does not."""
    lines = list(re.finditer(r"\S[^\r\n]*", text))
    width = max((len(line[0]) for line in lines), default=0)
    is_chat = sum(bool(TURN.match(line[0])) for line in lines) >= max(2, len(lines) / 3)
    starts = []
    for line, following in pairwise(lines):
        new = following[0]
        has_gap = len(text[line.end() : following.start() + 1].splitlines()) > 2
        is_item = ITEM.match(new) and not is_in_brackets(text, following.start())
        is_marked = is_item or line[0][0] == "#" or (is_chat and TURN.match(new))
        # Wrapping breaks a line only where the next word would not fit, and at some 120 columns.
        had_room = len(line[0]) + len(new.split()[0][:20]) < 0.75 * max(width, 40) or width > 150
        opens = new[0].isalpha() and not is_small(new[0]) and not line[0].rstrip().endswith(",")
        if has_gap or is_marked or (had_room and opens):
            starts.append(following.start())
    return starts


def sentence_starts(text: str) -> list[int]:
    """The character at which each sentence begins."""
    starts = starts_after_stops(text)
    return sorted({*starts, *starts_of_lines(text)}) if "\n" in text else starts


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
