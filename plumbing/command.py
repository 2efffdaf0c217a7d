"""Run a command as a program, and report a mistake in one line."""

import io
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import disable_progress_bars

from plumbing.flags import parse


def printable(text: str) -> str:
    """Someone's text on one line, with what a terminal would obey written out: "\\x1b[2J"."""
    obeyed = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(obeyed, lambda found: ascii(found[0])[1:-1], " ".join(text.split()))


def to_paste(name: str, *arguments: object) -> str:
    """A command to paste into a shell: "python ask.py ...", or once installed, "pghc ask ..."."""
    installed = Path(__file__).parents[1].name == "_pghc"
    words = [*(["pghc", name] if installed else ["python", f"{name}.py"]), *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def run(command: Callable[[Any], object], settings: type, description: str | None) -> None:
    """Run a command as a program. `python -X dev` shows the traceback behind an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a user's letters
    if not sys.stderr.isatty():
        disable_progress_bars()  # the hub draws them even for files that it has already
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        command(parse(settings, description))
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has an exception of its own. The CPU's, MPS and cuBLAS use words.
        words = re.search("out of memory|DefaultCPUAllocator|ALLOC_FAILED", str(error))
        if not words and not isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            raise
        advice = "close other programs, or use a smaller model"
        if hasattr(settings, "micro_batch"):
            advice = "lower --micro-batch (try 4); the batch size and the recipe stay the same"
        elif hasattr(settings, "batch_size"):
            advice = "lower --batch-size"
        sys.exit(f"error: out of memory: {advice}")
    except (ValueError, OSError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit("error: " + printable(str(error)))
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        sys.exit(130)
