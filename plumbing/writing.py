"""Outputs: each appears whole or not at all, and replaces nothing but our own earlier one."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from plumbing.reading import read_values

SCRATCH = ".pghc-partial"


def check_output(path: Path, mark: str | None, flag: str) -> None:
    """The one rule: a path is free, or a plain file that is empty or has the regex `mark` in it."""
    if not os.path.lexists(path):
        return
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            head = file.read(2**24)
        if not head or (mark is not None and re.search(mark.encode(), head)):
            return
    raise ValueError(f"{path} exists, and is not a file that this wrote: choose another {flag}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write somewhere else, then rename: a crash or a full disk leaves the old file as it was."""
    scratch = path.parent / f"{SCRATCH}-{uuid4().hex[:8]}"  # others may be writing beside it
    try:
        scratch.mkdir(parents=True)
        yield scratch / path.name
        with open(scratch / path.name, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch / path.name, path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {path} ({error}); what was saved before is safe") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError(f"the weights are not finite, so {path} was not written: lower --lr")
    with atomic(path) as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(partial.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def lock(path: Path, message: str) -> AbstractContextManager:
    """Keep other processes out. The system lets go of it if this one is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path).acquire(timeout=0)
    except Timeout:
        raise ValueError(message) from None


@contextmanager
def json_lines(path: Path, key: str, flag: str) -> Iterator[tuple[list, Callable[[dict], None]]]:
    """Continue a file whose lines each begin with `key`. Gives its rows, and a way to add one."""
    check_output(path, rf'\A\{{"{key}": ', flag)
    with lock(path.with_name(f".{path.name}.pghc-lock"), f"another process is writing {path}"):
        raw = path.read_bytes() if path.exists() else b""
        if raw and not raw.endswith(b"}\n"):  # a kill can leave part of a line
            os.truncate(path, raw.rfind(b"\n") + 1)
        rows = read_values(path, "JSON lines") if raw else []

        def append(row: dict) -> None:
            rows.append(row)
            with path.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")

        yield rows, append
