"""A BERT's tokenizer, from and to the files that Hugging Face uses."""

import json
import math
import re
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, Tokenizer, normalizers

from plumbing.reading import read_json
from plumbing.writing import write_json

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.txt"]


# A setting in tokenizer_config.json -> its name in the normalizer. The former has the last word.
SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Classes that are BERT's WordPiece under another name.
WORDPIECE = r"(Bert|DistilBert|Electra|MobileBert|ConvBert)Tokenizer(Fast)?"
GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")  # whatever tokenizer.json says


def read_options(folder: Path) -> dict:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def longest_input(folder: Path) -> float:
    """The window that a model says it was made for."""
    length = read_options(folder).get("model_max_length")
    return int(length) if isinstance(length, int | float) and 16 <= length < 1e9 else math.inf


def load_tokenizer(folder: Path) -> Tokenizer:
    options = read_options(folder)
    kind = options.get("tokenizer_class")
    if kind is None and (folder / "config.json").exists():
        kind = read_json(folder / "config.json").get("tokenizer_class")
    if kind and kind not in GENERIC and not re.fullmatch(WORDPIECE, str(kind)):
        raise ValueError(f"{folder}: its tokenizer is {kind}, and only BERT's is implemented")
    if options.get("do_basic_tokenize") is False:
        raise ValueError(f"{folder}: a tokenizer without do_basic_tokenize is not implemented")
    whole, vocab = folder / "tokenizer.json", folder / "vocab.txt"
    if not whole.exists() and not vocab.exists():
        raise ValueError(f"{folder} has neither tokenizer.json nor vocab.txt")
    try:
        if whole.exists():
            tokenizer = Tokenizer.from_file(str(whole))
        else:  # only a cased vocabulary has capitals
            words = BertWordPieceTokenizer(str(vocab))
            words.normalizer.lowercase = words.token_to_id("A") is None
            tokenizer = Tokenizer.from_str(words.to_str())
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"{folder}: the tokenizer cannot be read: {error}") from None
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        for theirs, ours in SETTINGS.items():
            if isinstance(options.get(theirs), bool):
                setattr(normalizer, ours, options[theirs])
    if tokenizer.token_to_id("[CLS]") is None or tokenizer.token_to_id("[SEP]") is None:
        raise ValueError(f"{folder}: the tokenizer has no [CLS] and [SEP], so it is not BERT's")
    return tokenizer


def ready(tokenizer: Tokenizer, vocab_size: int, name: str) -> Tokenizer:
    """Any model's tokenizer, as data.Encoder needs it."""
    if max(tokenizer.get_vocab().values()) >= vocab_size:
        raise ValueError(f"{name}: the tokenizer has more tokens than the model")
    tokenizer.no_truncation()  # windows are cut in data.py
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in someone's text is just text
    return tokenizer


def save_tokenizer(folder: Path, tokenizer: Tokenizer, max_length: int) -> None:
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    options: dict = {"do_lower_case": False}
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        options = {theirs: getattr(normalizer, ours) for theirs, ours in SETTINGS.items()}
    write_json(folder / "tokenizer_config.json", options | {"model_max_length": max_length})
