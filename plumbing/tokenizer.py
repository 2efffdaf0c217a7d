"""A model's tokenizer, from and to the files that Hugging Face uses."""

import json
import re
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, Tokenizer, processors

from data import Encoder
from plumbing.reading import read_json
from plumbing.writing import write_json

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.txt", "merges.txt"]
# A setting in tokenizer_config.json, which has the last word -> its place in a Tokenizer.
SETTINGS = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
# The classes whose files say all that they do.
KNOWN = r"((Distil|Mobile|Conv)?Bert|Electra|(XLM)?Roberta|PreTrained)?Tokenizer(Fast|sBackend)?"


def read_options(folder: Path) -> dict:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def longest_input(folder: Path, positions: int) -> int:
    """The window that a model says it was made for."""
    length = read_options(folder).get("model_max_length", positions)
    plausible = type(length) in (int, float) and length >= 16
    return int(min(length, positions)) if plausible else positions


def load_tokenizer(folder: Path, config: dict) -> Tokenizer:
    options = read_options(folder)
    if not re.fullmatch(
        KNOWN, kind := str((config | options).get("tokenizer_class") or "BertTokenizer")
    ):
        raise ValueError(f"{folder}: its tokenizer, {kind}, is not implemented")
    if options.get("do_basic_tokenize") is False:
        raise ValueError(f"{folder}: a tokenizer without do_basic_tokenize is not implemented")
    whole, _, vocab, merges = (folder / name for name in TOKENIZER_FILES)
    try:
        if vocab.exists() and not whole.exists():
            words = BertWordPieceTokenizer(str(vocab))
            words.normalizer.lowercase = words.token_to_id("A") is None  # no capitals: uncased
            tokenizer = Tokenizer.from_str(words.to_str())
        elif merges.exists() and not whole.exists():
            pieces = ByteLevelBPETokenizer(str(folder / "vocab.json"), str(merges))
            tokenizer = Tokenizer.from_str(pieces.to_str())
            ends = [(token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>")]
            tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
        else:
            tokenizer = Tokenizer.from_file(str(whole))
        if tokenizer.post_processor is None:
            ends = [(token, tokenizer.token_to_id(token)) for token in ("[SEP]", "[CLS]")]
            tokenizer.post_processor = processors.BertProcessing(*ends)
    except Exception as error:  # tokenizers raises nothing narrower
        advice = "transformers' save_pretrained writes one"
        raise ValueError(f"{folder} needs a usable tokenizer.json ({error}): {advice}") from None
    for theirs, (part, ours) in SETTINGS.items():
        if isinstance(options.get(theirs), bool) and hasattr(getattr(tokenizer, part), ours):
            setattr(getattr(tokenizer, part), ours, options[theirs])
    return tokenizer


def make_encoder(tokenizer: Tokenizer, config: dict, max_length: int, name: str) -> Encoder:
    """The tokenizer shows how it wants a pair laid out. Only two layouts are known here."""
    if max(tokenizer.get_vocab().values()) >= config["vocab_size"]:
        raise ValueError(f"{name}: the tokenizer has more tokens than the model")
    tokenizer.no_truncation()  # windows are cut in data.py
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in someone's text is just text
    text, pair = tokenizer.encode("a", add_special_tokens=False).tokens, tokenizer.encode("a", "a")
    cls, sep, separators = pair.tokens[0], pair.tokens[-1], len(pair.ids) - 2 * len(text) - 2
    if separators not in (1, 2) or pair.tokens != [cls, *text, *[sep] * separators, *text, sep]:
        raise ValueError(f"{name} lays out a question as neither BERT nor RoBERTa")
    # This would take a word's space off its offsets, and so with RobBERT the word's first letter.
    tokenizer.post_processor = None
    segments = any(pair.type_ids) and config.get("type_vocab_size", 0) > 1
    return Encoder(
        tokenizer, max_length, cls=cls, sep=sep, separators=separators, segments=segments
    )


def copy_tokenizer(source: Path, config: dict, folder: Path, max_length: int) -> None:
    tokenizer = load_tokenizer(source, config)
    whole = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    write_json(folder / "tokenizer.json", whole)
    options = {"do_lower_case": False, "model_max_length": max_length}
    options |= {k: v for k, v in read_options(source).items() if re.search("_(class|token)$", k)}
    for theirs, (part, ours) in SETTINGS.items():
        if hasattr(getattr(tokenizer, part), ours):
            options[theirs] = getattr(getattr(tokenizer, part), ours)
    write_json(folder / "tokenizer_config.json", options)
