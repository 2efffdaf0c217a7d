"""What any such program needs, and the lesson does not. Each file is named for its one job."""

import runpy
import sys

COMMANDS = ["train", "evaluate", "audit", "ask", "paraphrase", "plot", "demo"]


def main() -> None:
    """The installed command: `pghc train ...` is `python train.py ...`, from any folder."""
    if (command := sys.argv.pop(1) if sys.argv[1:] else None) not in COMMANDS:
        print(f"usage: pghc {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if command in ("-h", "--help") else 2)
    runpy.run_module(f"pghc.{command}", run_name="__main__", alter_sys=True)
