"""Files that appear whole or not at all, and a lock for a folder that needs one writer."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

SCRATCH = ".pghc-partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write somewhere else, then rename: a crash or a full disk leaves the old file as it was."""
    scratch = path.parent / f"{SCRATCH}-{uuid4().hex[:8]}"  # others may be writing beside it
    scratch.mkdir()
    try:
        yield scratch / path.name
        with open(scratch / path.name, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(scratch / path.name, path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {path} ({error}); what was saved before is safe") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def clear_scratch(folder: Path) -> None:
    """Delete what killed writes left behind, which may be most of a checkpoint."""
    for scratch in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_bytes(json.dumps(value, indent=1).encode() + b"\n")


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
