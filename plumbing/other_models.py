"""Models that bert.py cannot run, through transformers: other readers, and translators."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bert import Layout
from data import Encoder
from pghc import NEVER
from plumbing.downloads import cause, locate
from plumbing.tokenizer import longest_input, make_encoder

FLAN = "google/flan-t5-base"
OPUS = "Helsinki-NLP/opus-mt-{source}-{target}"
# An OPUS model with several target languages or scripts must be told which, by a leading tag.
TAGS = {"zh": ">>cmn_Hans<<", "vi": ">>vie<<"}
# T5 is told in words. For other languages, give the name itself as the pivot.
LANGUAGES = {"en": "English", "de": "German", "fr": "French", "ro": "Romanian", "nl": "Dutch"}


def load(name: str, kind: str, extra: str, pickle: bool = False) -> tuple[Any, Any]:
    """A whole model of this Auto class, and its tokenizer. The model's own code is never run."""
    try:
        import transformers  # optional, and slow to load
    except ImportError:
        raise ValueError(f'{name} needs transformers: pip install ".[{extra}]"') from None
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    folder = locate(name, pickle=pickle)
    safe = {"trust_remote_code": False, "local_files_only": True}
    options = {"use_safetensors": None if pickle else True, "dtype": torch.float32, **safe}
    try:
        log.set_verbosity_error()
        log.disable_progress_bar()
        auto = getattr(transformers, kind)
        model, info = auto.from_pretrained(folder, output_loading_info=True, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safe)
    except Exception as error:  # transformers raises a dozen kinds
        raise ValueError(f"transformers cannot load {name} ({cause(error)})") from None
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
    if missing := sorted(info["missing_keys"]):  # they would be random
        problem = "a trained span head" if "qa_" in " ".join(missing) else "some weights"
        raise ValueError(f"{name} lacks {problem} ({missing[0]}): train it first")
    # With no files, transformers makes a tokenizer that knows its special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{name} has no tokenizer files")
    return model.eval(), tokenizer


class Fp32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class OtherReader(nn.Module):
    """Looks like a pghc.Reader to evaluate.predict, and has its span head in fp32 like one."""

    def __init__(self, model: nn.Module, has_segments: bool):
        super().__init__()
        self.model, self.has_segments = model, has_segments
        for module in model.modules():
            if type(module) is nn.Linear and module.out_features == 2:
                module.__class__ = Fp32Linear

    def forward(self, ids: Tensor, segments: Tensor, layout: Layout) -> tuple[Tensor, None]:
        more = {"token_type_ids": segments} if self.has_segments else {}
        output = self.model(input_ids=ids, attention_mask=layout.mask.long(), **more)
        logits = torch.stack([output.start_logits, output.end_logits], dim=1).float()
        return logits.masked_fill(~layout.mask[:, None], NEVER), None


def load_other(name: str) -> tuple[OtherReader, Encoder]:
    model, tokenizer = load(name, "AutoModelForQuestionAnswering", "readers")
    if not getattr(tokenizer, "is_fast", False):
        raise ValueError(f"{name}: its tokenizer gives no offsets, so answers cannot be placed")
    encoder = make_encoder(tokenizer.backend_tokenizer, model.config.to_dict(), 512, name)
    # A model with RoBERTa's two separators also leaves two of its positions unused.
    positions = getattr(model.config, "max_position_embeddings", 514) - 2 * (encoder.separators - 1)
    encoder.max_length = longest_input(locate(name), min(positions, 512))
    return OtherReader(model, encoder.segments), encoder


def translate(model: Any, tokenizer: Any, prefix: str, texts: list[str]) -> list[str]:
    inputs = tokenizer([prefix + text for text in texts], padding=True, return_tensors="pt")
    limit = 3 * inputs["input_ids"].shape[1] + 8
    # One question caught in a loop would keep its whole batch going to the limit.
    options = {"max_length": limit, "do_sample": False, "no_repeat_ngram_size": 4}
    output = model.generate(**inputs.to(model.device), **options)
    return tokenizer.batch_decode(output, skip_special_tokens=True)


def load_translators(
    translator: str, legs: list[tuple[str, str]], device: torch.device
) -> list[Callable[[list[str]], list[str]]]:
    """A function for each (source, target) leg of a journey."""
    for _, target in legs:  # asked for a language that it does not know, it writes nonsense
        if translator == FLAN and target not in LANGUAGES and len(target) <= 3:
            known = ", ".join(code for code in LANGUAGES if code != "en")
            raise ValueError(f"{FLAN} takes {known}, not {target}: add --translator '{OPUS}'")
    loaded = {}
    functions: list[Callable[[list[str]], list[str]]] = []
    for source, target in legs:
        name = translator.replace("{source}", source).replace("{target}", target)
        if name not in loaded:
            # Only Helsinki-NLP's own models, some of which have no safetensors, may come as .bin;
            # transformers reads tensors, and nothing else, out of those.
            official = name.startswith("Helsinki-NLP/") and not Path(name).exists()
            loaded[name] = load(name, "AutoModelForSeq2SeqLM", "translate", pickle=official)
        model, tokenizer = loaded[name]
        prefix = f"translate {LANGUAGES.get(source, source)} to {LANGUAGES.get(target, target)}: "
        if model.config.model_type == "marian":
            tags = [t for t in tokenizer.get_vocab() if t.startswith(">>") and t.endswith("<<")]
            prefix = TAGS.get(target, f">>{target}<<") + " " if tags else ""
            if tags and prefix.strip() not in tags:
                raise ValueError(f"{name} needs one of {' '.join(tags)}: add it to TAGS")
        functions.append(partial(translate, model.to(device), tokenizer, prefix))
    return functions
