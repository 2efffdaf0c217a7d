"""From questions to batches: sentences, tokens, labels, windows, and the position prior.

    [text -> tokens] -> encoder -> span scores -> loss -> answer

What this file teaches: position bias is a property of the data. `select` puts it in,
`sentence_prior` measures it, and `move` and `lineup` take it out. A question takes four forms:

    Question    text, and answers as character offsets
    Example     the same in tokens
    Window      as much of an example's context as fits beside its question
    Batch       some windows as tensors:  [CLS] question [SEP] context [SEP]

It needs sentences.py, and nothing else of this project.

Shapes:  B rows    L the longest row    T real tokens    N a context's tokens    S its sentences
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from sentences import marked_sentences, sentence_at, sentence_starts

MAX_QUESTION = 64  # tokens
MAX_ANSWER = 30  # tokens; more if the training answers need it
STRIDE = 128  # tokens from the start of one window to the start of the next
BUCKETS = ["1", "2", "3", "4", "5+"]  # the sentence that an answer is in; later ones are rare
FIFTHS = ["0-20%", "20-40%", "40-60%", "60-80%", "80-100%"]  # of the way through a context
OTHERS = 4  # windows without its answer that a question brings to an epoch, at most


class Question(NamedTuple):
    id: str
    text: str
    context: str  # the paragraph that holds the answer
    answers: list[str]  # every answer that counts as right: dev has about three. None: abstain
    spans: list[tuple[int, int]]  # context[start:stop], for those that the context contains


# ---- Sentences, and the bias ----


def buckets(questions: list[Question], places: list[int | None]) -> list[str | None]:
    """For one character of each question's context, the bucket of its sentence.

    It is None where there is no such character, or where the text, like Thai, marks no sentences.
    """
    starts = marked_sentences(q.context for q in questions)
    found: list[str | None] = []
    for q, place in zip(questions, places, strict=True):
        if place is None or q.context not in starts:
            found.append(None)
        else:
            k = sentence_at(starts[q.context], place)
            found.append(BUCKETS[min(k, 4)])
    return found


def select(questions: list[Question], split: str, fraction: float, seed: int) -> list[Question]:
    """The training set: "k1" keeps the questions answered in sentence 1. This is the bias.

    Real data gets there without help: people who write questions tend to read from the top.
    """
    chosen = [q for q in questions if q.spans or not q.answers]
    if split != "full":
        wanted = BUCKETS[int(split[1]) - 1]
        starts = [q.spans[0][0] if q.spans else None for q in chosen]  # of each first answer
        found = buckets(chosen, starts)
        # A question with no answer is in no sentence. Those are kept as often as the others are.
        share = found.count(wanted) / max(sum(bool(q.answers) for q in chosen), 1)
        rng = random.Random(seed)
        kept = []
        for q, bucket in zip(chosen, found, strict=True):
            if bucket == wanted or (not q.answers and rng.random() < share):
                kept.append(q)
        chosen = kept
    sample = random.Random(seed).sample(range(len(chosen)), round(fraction * len(chosen)))
    return [chosen[i] for i in sorted(sample)]


def hold_out(questions: list[Question]) -> tuple[list[Question], list[Question]]:
    """Questions to train on, and those of a tenth of the contexts to score.

    Whole contexts are held out, or the model would be scored on text that it had studied. They
    are the same for every seed and remedy, so that runs can be compared.
    """
    contexts = list(dict.fromkeys(q.context for q in questions))
    held = set(random.Random(0).sample(contexts, max(len(contexts) // 10, 1)))
    rest = [q for q in questions if q.context not in held]
    return rest, [q for q in questions if q.context in held]


# ---- Tokens, labels and windows ----


class Passage(NamedTuple):
    """A context in tokens. All the questions about it share this one copy.

    A token is a word, or a piece of a rare one: "##s" continues the token before it.

    text       Ada built it. It creaks.
    tokens     ada built it . it creak ##s .
    offsets    0-3 4-9 10-12 ...
    bounds     0              4              8
    """

    ids: np.ndarray  # (N,): each token's number in the vocabulary
    offsets: np.ndarray  # (N, 2): token t is context[offsets[t, 0] : offsets[t, 1]]
    bounds: np.ndarray  # (S + 1,): sentence s is tokens bounds[s] to bounds[s + 1] - 1

    def sentence(self, tokens: np.ndarray | tuple[int, int]) -> np.ndarray:
        """The sentence of each of these tokens, counted from 0."""
        return np.searchsorted(self.bounds, tokens, side="right") - 1


class Example(NamedTuple):
    id: str
    question: list[int]  # all of its tokens, though a row may show fewer
    passage: Passage
    answer: tuple[int, int] | None  # its first and last token in the passage
    answerable: bool = True  # if not, `answer` is None or a decoy: see TrainingSet.with_decoy


class Window(NamedTuple):
    """BERT has only 512 positions, so a long context is read in overlapping slices."""

    example: Example
    start: int  # the passage's tokens start to stop - 1
    stop: int

    def answer(self) -> tuple[int, int] | None:
        """The answer's first and last token within this window, if all of it is here."""
        if self.example.answer is None or not self.example.answerable:
            return None
        first, last = self.example.answer
        if self.start <= first and last < self.stop:
            return first - self.start, last - self.start
        return None

    def alone(self) -> "Window":
        """The same row, as if the context had nothing but this window's tokens."""
        whole, N = self.example.passage, self.stop - self.start
        bounds = np.unique((whole.bounds - self.start).clip(0, N))
        part = slice(self.start, self.stop)
        passage = Passage(whole.ids[part], whole.offsets[part], bounds)
        answer = self.answer()
        example = self.example._replace(passage=passage, answer=answer, answerable=bool(answer))
        return Window(example, 0, N)


@dataclass
class Batch:
    """One row for each window, padded to the longest:

    ids         [CLS] who ? [SEP] ada built it . [SEP] [PAD]
    segments      0    0  0   0    1    1    1 1   1     0
    mask          1    1  1   1    1    1    1 1   1     0
    context       0    0  0   0    1    1    1 1   0     0
    """

    ids: Tensor  # (B, L)
    segments: Tensor  # (B, L): 0 for the first text, 1 for the second
    mask: Tensor  # (B, L): True on real tokens
    slots: Tensor  # (T,): where those are in the flattened grid; see Layout in bert.py
    context: Tensor  # (B, L): True where an answer can be
    labels: Tensor  # (B, 2): the answer's first and last token; (4, 4) above
    prior: Tensor  # (B, 2, L): see sentence_prior; 0 outside the context

    def __len__(self) -> int:
        return len(self.ids)

    def to(self, device: torch.device) -> Self:
        # Only with CUDA is it safe not to wait for the copy.
        hurry = device.type == "cuda"
        return type(self)(*(t.to(device, non_blocking=hurry) for t in vars(self).values()))


def label(passage: Passage, start: int, stop: int) -> tuple[int, int] | None:
    """The first and last token that overlap context[start:stop].

    People mark characters, and the model picks tokens. An answer that begins or ends inside a
    token gets that whole token.
    """
    token_starts, token_stops = passage.offsets.T
    first = int(token_stops.searchsorted(start, side="right"))  # the first to stop after `start`
    last = int(token_starts.searchsorted(stop, side="left")) - 1  # the last to start before `stop`
    return (first, last) if first <= last else None


@dataclass
class Encoder:
    """How text becomes model input. A run keeps its own, so it is evaluated as it was trained."""

    tokenizer: Tokenizer
    max_length: int = 512
    context_first: bool = False  # [CLS] context [SEP] question [SEP], as the paper writes it
    max_answer: int = MAX_ANSWER
    cls: str = "[CLS]"  # opens a row, and comes to stand for all of it
    sep: str = "[SEP]"  # closes each of its two texts
    separators: int = 1  # how many stand between the two; RoBERTa has 2
    segments: bool = True  # are the two told apart by segment? Not so in RoBERTa and DistilBERT
    abstains: bool = False  # was the reader taught to say that there is no answer?

    def tokenize(self, texts: list[str]) -> Iterator[Encoding]:
        for i in range(0, len(texts), 1000):  # in parallel, but few at once: an Encoding is large
            yield from self.tokenizer.encode_batch(texts[i : i + 1000], add_special_tokens=False)

    def offsets(self, text: str, encoding: Encoding) -> np.ndarray:
        """(N, 2): the characters that each token stands for."""
        return np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)

    def passages(self, contexts: list[str], movable: bool = False) -> dict[str, Passage]:
        """Each distinct context, tokenized once.

        RoBERTa makes a word's space part of its token, so a context's first word looks like no
        other. If sentences are `movable`, that would give the first away wherever it was put. So
        it gets a space too.
        """
        space = " " if movable else ""
        distinct = list(dict.fromkeys(contexts))
        encodings = self.tokenize([space + text for text in distinct])
        passages = {}
        for text, encoding in zip(distinct, encodings, strict=True):
            ids = np.array(encoding.ids, dtype=np.int32)
            offsets = (self.offsets(text, encoding) - len(space)).clip(min=0)
            offsets = np.asfortranarray(offsets)  # each column in one piece, to be searched
            # Sentences are found in characters. Each later one opens with the first token that
            # reaches into it.
            opens = offsets[:, 1].searchsorted(sentence_starts(text)[1:], side="right")
            passages[text] = Passage(ids, offsets, np.array([0, *opens, len(ids)]))
        return passages

    def examples(self, questions: list[Question], movable: bool = False) -> list[Example]:
        """Where a question has several answers, the first is the one to learn."""
        passages = self.passages([q.context for q in questions], movable)
        asked = self.tokenize([q.text for q in questions])
        examples = []
        for q, tokens in zip(questions, asked, strict=True):
            passage = passages[q.context]
            answer = label(passage, *q.spans[0]) if q.spans else None
            examples.append(Example(q.id, tokens.ids, passage, answer, bool(q.answers)))
        return examples

    def shown(self, question: list[int]) -> list[int]:
        """A question's tokens, cut short where they would crowd out the context."""
        return question[: min(MAX_QUESTION, self.max_length // 2)]

    def frame(self, question: list[int]) -> int:
        """How many of a row's tokens are not context: [CLS], the question, and each [SEP]."""
        return 1 + len(self.shown(question)) + self.separators + 1

    def room(self, question: list[int]) -> int:
        """How many tokens of context fit beside this question."""
        return self.max_length - self.frame(question)

    def stride(self, room: int) -> int:
        """Windows overlap by at least half, so an answer cut by one edge is whole in the next."""
        return min(STRIDE, max(room // 2, 1))

    def length(self, window: Window) -> int:
        """How many tokens its row has."""
        return self.frame(window.example.question) + window.stop - window.start

    def windows(self, example: Example, room: int | None = None) -> list[Window]:
        """Slices that cover the context. Nearly all of SQuAD needs only one."""
        N = len(example.passage.ids)
        if N == 0:
            return []
        room = room or self.room(example.question)
        stride = self.stride(room)
        overflow = max(N - room, 0)
        starts = range(0, overflow + stride, stride)
        return [Window(example, start, min(start + room, N)) for start in starts]

    def too_long(self, examples: list[Example]) -> dict[str, list[str]]:
        """The ids of the examples that this encoder's two limits cut short, to tell the user."""
        answered = [(e.id, e.answer) for e in examples if e.answer]
        return {
            "cut_questions": [e.id for e in examples if self.shown(e.question) != e.question],
            "long_answers": [id for id, (a, z) in answered if z - a + 1 > self.max_answer],
        }

    def batch(self, windows: list[Window], prior: np.ndarray | None = None) -> Batch:
        """Lay the windows out as in Batch's picture. `prior` is from sentence_prior."""
        B = len(windows)
        L = max(self.length(window) for window in windows)
        ids, segments = np.zeros((2, B, L), dtype=np.int64)
        mask, context = np.zeros((2, B, L), dtype=bool)
        labels = np.zeros((B, 2), dtype=np.int64)  # 0 is [CLS]: "the answer is not all in here"
        shares = np.zeros((B, 2, L), dtype=np.float32)
        cls, sep = (self.tokenizer.token_to_id(token) for token in (self.cls, self.sep))
        for b, window in enumerate(windows):
            question = self.shown(window.example.question)
            passage = window.example.passage
            text = passage.ids[window.start : window.stop].tolist()
            one, two = (text, question) if self.context_first else (question, text)
            opening = [cls, *one, *[sep] * self.separators]
            row = [*opening, *two, sep]
            ids[b, : len(row)] = row
            mask[b, : len(row)] = True
            segments[b, len(opening) : len(row)] = self.segments

            at = 1 if self.context_first else len(opening)  # where the context begins
            context[b, at : at + len(text)] = True
            if answer := window.answer():
                labels[b] = at + answer[0], at + answer[1]
            if prior is not None:
                sentences = passage.sentence(np.arange(window.start, window.stop))
                # "clip" sends any later sentence to the prior's last column, which is 0.
                shares[b, :, at : at + len(text)] = prior.take(sentences, axis=1, mode="clip")
        arrays = ids, segments, mask, np.flatnonzero(mask), context, labels, shares
        return Batch(*map(torch.from_numpy, arrays))


# ---- What the training answers have in common ----


def answer_limit(examples: list[Example]) -> int:
    """The longest answer worth looking for: one that 99% of the training answers fit in.

    Without a limit, a likely start could pair with a likely end many sentences away.
    """
    lengths = [e.answer[1] - e.answer[0] + 1 for e in examples if e.answer]
    return max(MAX_ANSWER, int(np.quantile(lengths, 0.99, method="higher")))


def sentence_prior(examples: list[Example]) -> np.ndarray:
    """(2, S + 1): the share of answers that start, and that end, in each sentence.

    This is the best guess that anyone could make without reading. On k1 the first row is
    [1, 0, ...]. The last column is 0, and stands for all later sentences.
    """
    found = np.array([e.passage.sentence(e.answer) for e in examples if e.answer])  # (answers, 2)
    columns = found.max() + 2
    counts = np.stack([np.bincount(sentences, minlength=columns) for sentences in found.T])
    return counts / len(found)


class TrainingSet:
    """The windows to train on, and the prior that their answers give.

    A question about a whole paper has some fifty windows, and nearly all teach only "not here".
    So an epoch has each window that holds an answer, and a few of the others. Then the cost
    follows the questions, and not the length.
    """

    def __init__(self, encoder: Encoder, examples: list[Example]):
        self.encoder = encoder
        self.examples: list[Example] = []  # those that have an answer
        self.windows: list[Window] = []  # in every epoch
        self.spare: list[list[Window]] = []  # for each long context, its windows with no answer
        self.left_out: list[str] = []  # ids
        self.place: dict[str, int] = {}  # an id -> its place among self.examples, or the nearest
        self.rivals = 3  # how many sentences `lineup` borrows; a recipe may change it as a run goes
        seen = []  # the examples as the model meets them
        for example in examples:
            windows = encoder.windows(example, self.room(example))
            holding = [window for window in windows if window.answer()]
            others = [window for window in windows if not window.answer()]
            # With no window that shows its whole answer, an example could only mislead.
            if not windows or (example.answerable and not holding):
                self.left_out.append(example.id)
                continue
            self.place[example.id] = len(self.examples)
            if example.answerable:
                self.examples.append(example)
            if len(others) <= OTHERS:
                self.windows += windows
                seen.append(example)
            else:
                # The model sees only a window, so the place in that is all it could cheat by.
                # The prior and the remedies therefore take each as a context of its own.
                alone = [window.alone() for window in holding]
                self.windows += alone
                self.spare.append(others)
                seen += [window.example for window in alone]
        if not self.examples:
            raise ValueError("no training answer fits in a window: raise --max-length")
        self.prior = sentence_prior(seen)
        self.abstains = not all(example.answerable for example in examples)
        self.per_epoch = len(self.windows) + OTHERS * len(self.spare)
        self.epoch = lru_cache(maxsize=1)(self.shuffled)  # each step asks for the same one

    def room(self, example: Example) -> int:
        return self.encoder.room(example.question)

    def shuffled(self, seed: int, epoch: int) -> list[Window]:
        """One epoch's windows, in an order of its own."""
        rng = np.random.default_rng([seed, epoch])
        windows = list(self.windows)
        for others in self.spare:
            windows += [others[j].alone() for j in rng.choice(len(others), OTHERS, replace=False)]
        windows = [w if w.example.answerable else self.with_decoy(w, rng) for w in windows]
        return [windows[j] for j in rng.permutation(len(windows))]

    def with_decoy(self, window: Window, rng: np.random.Generator) -> Window:
        """Give a context that has no answer a sentence for the remedies to treat as the answer's.

        If they left it alone, "the paragraph reads well" would mean "no answer": a new shortcut.
        The decoy is drawn by the prior, so they do to it just what they do to the real ones.
        """
        bounds = window.example.passage.bounds
        sentences = np.flatnonzero(np.diff(bounds))  # those that have tokens
        odds = self.prior[0].take(sentences, mode="clip") + 1e-9
        k = rng.choice(sentences, p=odds / odds.sum())
        decoy = bounds[k], bounds[k + 1] - 1
        return window._replace(example=window.example._replace(answer=decoy))

    def batch(self, windows: list[Window]) -> Batch:
        batch = self.encoder.batch(windows, self.prior)
        if self.abstains:
            # At 0, the prior would count against [CLS]. The model would make up for that, and
            # abstain too often once the prior is gone. So [CLS] gets what answers get on average.
            batch.prior[:, :, 0] = torch.from_numpy((self.prior**2).sum(axis=1))
        return batch


# ---- Take the bias out of the data ----
#
# Where a remedy does nothing it hands back the very window that it got, and train.py counts those.


def move(window: Window) -> Window:
    """Not the paper's: put the answer's sentence at a random place among the others.

        A b c d   ->   A b c d,  b A c d,  b c A d  or  b c d A

    Then position says nothing about the answer, and there is no shortcut to unlearn. This is
    done anew each time that a window is drawn, so each epoch sees other places. Reordering
    sentences is a known idea, of which this is our variant: docs/results.md has its sources.
    """
    passage, answer = window.example.passage, window.example.answer
    assert answer is not None
    # Each sentence as its tokens' old places. An answer that spans several takes them all along.
    sentences = np.split(np.arange(len(passage.ids)), passage.bounds[1:-1])
    first, last = passage.sentence(answer)
    others = sentences[:first] + sentences[last + 1 :]
    gap = int(torch.randint(len(others) + 1, ()))  # n other sentences leave n + 1 gaps
    if not others:
        return window
    moved = others[:gap] + sentences[first : last + 1] + others[gap:]

    old_place = np.concatenate(moved)  # (N,): for each new place
    new_place = old_place.argsort()  # (N,): for each old place
    bounds = np.cumsum([0, *map(len, moved)])
    passage = Passage(passage.ids[old_place], passage.offsets[old_place], bounds)
    answer = new_place[answer[0]], new_place[answer[1]]
    return window._replace(example=window.example._replace(passage=passage, answer=answer))


def answer_sentence(example: Example) -> tuple[np.ndarray, tuple[int, int]]:
    """The ids of the sentence, or sentences, that hold the answer; and its place among them."""
    passage, answer = example.passage, example.answer
    assert answer is not None
    first, last = passage.sentence(answer)
    start, stop = passage.bounds[first], passage.bounds[last + 1]
    return passage.ids[start:stop], (answer[0] - start, answer[1] - start)


def lookalike(example: Example) -> Example:
    """The example, pointing at the sentence that has the most of its question's tokens."""
    passage = example.passage
    asked = set(example.question)
    shared = [len(asked.intersection(passage.ids[a:b])) for a, b in pairwise(passage.bounds)]
    start = passage.bounds[np.argmax(shared)]
    return example._replace(answer=(start, start))


def lineup(window: Window, training: TrainingSet, near: int = 20) -> Window:
    """Our own: set the answer's sentence among sentences of its own kind.

        A b c d   ->   A X Y Z      X, Y and Z answer other training questions

    `move` leaves a tell. A first sentence sounds like one wherever it is put: it names its
    subject, and has no "he" or "however". In a line-up they all sound so, and only the question
    can tell them apart. `move` comes after this, or A would always be first.
    """
    example = window.example
    assert example.answer is not None
    # The price is the paragraph, which may say who "he" is. So it is paid only as often as the
    # data favours this sentence: always on k1, and about one time in four on unbiased data.
    sentence = example.passage.sentence(example.answer)[0]
    if torch.rand(()) >= training.prior[0, sentence]:
        return window
    own, (first, last) = answer_sentence(example)

    # Questions that are near in the file tend to share a topic, which makes them fair rivals.
    i = training.place[example.id]
    neighbours = training.examples[max(i - near, 0) : i + near + 1]
    candidates = [neighbours[j] for j in torch.randperm(len(neighbours)).tolist()]
    # The true answer may be in another window, while this one has only a decoy.
    whole = next((e for e in neighbours if e.id == example.id), example)
    assert whole.answer is not None
    truth = set(whole.passage.ids[whole.answer[0] : whole.answer[1] + 1].tolist())
    if not example.answerable:  # the hard part is to turn down the sentence that nearly fits
        candidates.insert(0, lookalike(example))

    sentences = [own]
    room = training.room(example) - len(own)  # a line-up must fit in one window
    if room < 0:  # the answer's sentence alone needs several
        return window
    for candidate in candidates:
        if len(sentences) > training.rivals:
            break
        ids, _ = answer_sentence(candidate)
        # One that has the answer's words may be a right answer too, and must not be called wrong.
        may_be_right = truth <= set(ids.tolist())
        # Several questions may share a sentence, and it should stand there once.
        is_there = any(np.array_equal(ids, other) for other in sentences)
        if len(ids) <= room and not may_be_right and not is_there:
            sentences.append(ids)
            room -= len(ids)
    if training.rivals and len(sentences) == 1:  # none was found, so the paragraph must do
        return window

    bounds = np.cumsum([0, *map(len, sentences)])
    offsets = np.zeros((bounds[-1], 2), dtype=np.int64)  # no text has these tokens in a row
    passage = Passage(np.concatenate(sentences), offsets, bounds)
    return Window(example._replace(passage=passage, answer=(first, last)), 0, len(passage.ids))
