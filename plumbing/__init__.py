"""What any such program needs, and the lesson does not. Each file is named for its one job."""

import runpy
import sys
from pathlib import Path

COMMANDS = ["train", "evaluate", "audit", "ask", "paraphrase", "plot", "demo"]


def main() -> None:
    """The installed command: `pghc train ...` is `python train.py ...`, from any folder."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command not in COMMANDS:
        print(f"usage: pghc {{{','.join(COMMANDS)}}} [--help] ...")
        sys.exit(0 if command in ("-h", "--help") else 2)
    # The files import each other by their plain names, which only this process gets to see.
    here = Path(__file__).parent.parent
    sys.path.insert(0, str(here))
    del sys.argv[0]
    runpy.run_path(str(here / f"{command}.py"), run_name="__main__")
