"""A dataclass of settings becomes a command: its flags, and one line for a mistake."""

import argparse
import gc
import io
import logging
import math
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import MISSING, field, fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from huggingface_hub.utils import disable_progress_bars

from plumbing.notes import printable

DEVICE_HELP = "cpu, cuda, cuda:1, mps... (default: a GPU if there is one)"
FP32_HELP = "compute in fp32, even where the hardware is faster in half precision"

# What a number may be: how to say it, and how to test it. NaN fails every test.
Range = tuple[str, Callable[[float], bool]]
POSITIVE: Range = "above 0", lambda x: 0 < x < math.inf
NOT_NEGATIVE: Range = "at least 0", lambda x: 0 <= x < math.inf
SHARE: Range = "a share: at least 0 and below 1", lambda x: 0 <= x < 1
FRACTION: Range = "above 0 and at most 1", lambda x: 0 < x <= 1
COUNT: Range = "at least 1", lambda x: x >= 1
LENGTH: Range = "at least 16", lambda x: x >= 16
SEED: Range = "from 0 to 2^32 - 1", lambda x: 0 <= x < 2**32


def flag(default: Any, help: str, within: Range | None = None, **options: Any) -> Any:
    """A dataclass field that is also a flag. `options` go to argparse."""
    return field(default=default, metadata={"help": help, "within": within, **options})


def check(settings: Any) -> None:
    """Settings made in Python get the checks that argparse would make, and the ranges too."""
    for f in fields(settings):
        value, within = getattr(settings, f.name), f.metadata["within"]
        name, choices = "--" + f.name.replace("_", "-"), f.metadata.get("choices")
        if value is not None and within and not within[1](value):
            raise ValueError(f"{name} must be {within[0]}, not {value}")
        if value is not None and choices and value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}\n")


def parse(settings: type, description: str | None, argv: list[str] | None = None) -> Any:
    """Fill a dataclass from the command line. A field with no default is a positional."""
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for f in fields(settings):
        options = dict(f.metadata)
        del options["within"]
        if f.type is bool:
            on_or_off = argparse.BooleanOptionalAction
            options["action"] = "store_true" if f.default is False else on_or_off
        else:
            options["type"] = f.type
            while get_args(options["type"]):  # list[str] | None -> str
                options["type"] = get_args(options["type"])[0]
            if f.default not in (None, MISSING):
                options["help"] += " (default: %(default)s)"
        if f.default is MISSING:
            parser.add_argument(f.name, **options)
        else:
            parser.add_argument("--" + f.name.replace("_", "-"), default=f.default, **options)
    return settings(**vars(parser.parse_intermixed_args(argv)))


def run(main: Callable[[Any], object], settings: type, about: str | None, **instead: str) -> None:
    """Run `main` as a program. `python -X dev` shows the traceback behind an error.

    `instead` names a flag, and the "module:function" that takes main's place if it is given.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a user's letters
    if not sys.stderr.isatty():
        disable_progress_bars()  # the hub draws them even for files that it has already
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs each retry
    gc.set_threshold(200_000)  # by default, it would look through all the questions many times
    try:
        s = parse(settings, about)
        for name, function in instead.items():
            if getattr(s, name):  # that module imports this program, and must get this very copy
                package = __name__.removesuffix("plumbing.command")
                sys.modules[package + Path(sys.argv[0]).stem] = sys.modules["__main__"]
                main = pkgutil.resolve_name(package + function)
        main(s)
    except (RuntimeError, MemoryError) as error:
        words = "MemoryError|out of memory|DefaultCPUAllocator|ALLOC_FAILED"  # by allocator
        if not re.search(words, f"{type(error).__name__}: {error}"):
            raise
        smaller = [name for name in ("micro_batch", "batch_size") if hasattr(settings, name)]
        advice = f"lower --{smaller[0].replace('_', '-')} (try 4)" if smaller else "free some"
        sys.exit(f"error: out of memory: {advice}")
    except (ValueError, OSError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit("error: " + printable(str(error)))
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        sys.exit(130)
