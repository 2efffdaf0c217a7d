"""SQuAD, and a model's files from the Hugging Face hub.

A model is loaded from the folder that this gives, never by name. So transformers has no occasion
to ask the hub to convert one, which it would do in the user's name.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import constants, get_session, model_info, snapshot_download, utils

from bert import weight_files
from plumbing.notes import say
from plumbing.reading import digest
from plumbing.writing import atomic

URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/"
SHA256 = {
    "train": "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
    "dev": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
}
TIMEOUT = 10  # seconds. Left to itself, the hub's client would wait for an answer without end.
# All but the weights of BERT, of other readers and of translators.
SMALL_FILES = """
    config.json generation_config.json model.safetensors.index.json tokenizer.json
    tokenizer_config.json special_tokens_map.json added_tokens.json vocab.txt vocab.json merges.txt
    spm.model spiece.model sentencepiece.bpe.model source.spm target.spm
""".split()
PICKLE = "pytorch_model.bin"


def cause(error: Exception) -> str:
    """Each release of the hub's client raises another HTTP library's errors, so all are caught."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def squad(part: str) -> Path:
    """SQuAD 1.1's "train" or "dev" file, fetched once into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "pghc" / f"{part}-v1.1.json"
    if path.is_file() and digest(path) == SHA256[part]:
        return path
    say(f"downloading {URL}{path.name}")
    try:
        reply = get_session().get(URL + path.name, timeout=60)
        reply.raise_for_status()
        if hashlib.sha256(reply.content).hexdigest() != SHA256[part]:
            raise OSError("the checksum is wrong")
    except Exception as error:
        advice = f"fetch {URL}{path.name} and pass it with --{part}"
        raise OSError(f"could not download SQuAD ({cause(error)}): {advice}") from None
    with atomic(path) as partial:
        partial.write_bytes(reply.content)
    return path


@contextmanager
def quietly() -> Iterator[None]:
    """Without the hub's progress bars, which it draws even for files that it has."""
    shown = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()


def has_weights(folder: Path, pickle: bool) -> bool:
    safe = all(path.is_file() for path in weight_files(folder))
    return safe or (pickle and (folder / PICKLE).is_file())


@cache  # loading one model asks for it several times
def download(name: str, weights: bool, pickle: bool) -> Path:
    """The newest revision; or if the hub fails, the last download that is whole."""
    # The weights come last, so that where they are, all the rest is too.
    folder = download(name, False, pickle) if weights else None
    try:
        if folder:
            for files in [path.name for path in weight_files(folder)], [PICKLE] * pickle:
                if files and not has_weights(folder, pickle):
                    snapshot_download(name, revision=folder.name, allow_patterns=files)
            return folder
        revision = model_info(name, timeout=TIMEOUT).sha
        return Path(snapshot_download(name, revision=revision, allow_patterns=SMALL_FILES))
    except Exception as error:
        earlier = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        if whole := [folder for folder in earlier.glob("*") if has_weights(folder, pickle)]:
            return max(whole, key=os.path.getmtime)
        advice = "check the name, set HF_TOKEN if it is private or gated, or try again"
        problem = f"{name} is no folder, and its download failed ({cause(error)})"
        raise ValueError(f"{problem}: {advice}") from None


def locate(name: str, weights: bool = True, pickle: bool = False) -> Path:
    """The folder with a model's files, or without `weights` at least its small ones."""
    folder = Path(name) if Path(name).is_dir() else download(name, weights, pickle)
    if weights and not has_weights(folder, pickle):
        absent = next(path.name for path in weight_files(folder) if not path.is_file())
        raise ValueError(f"{name} has no {absent} (.bin files are pickles: never read)")
    return folder
